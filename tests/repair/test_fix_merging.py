import pytest
from fix_manifests import cut, prose, recording, run, word_times


def test_short_cuts_are_kept_by_default(tmp_path):
    fixed = run(tmp_path, [cut("a", 0, 0.3), cut("b", 0.3, 0.3)], min_cut_seconds=None)
    assert [c.id for c in fixed.kept] == ["a", "b"]


def test_neighbours_become_one_cut_with_one_full_span_supervision(tmp_path):
    items = [
        cut("b", 10.7, 0.5, "right.", speaker="x", alignment=word_times(["right"], 10.7)),
        cut("other", 50, 5),
        cut("a", 10, 0.6, "Yes,", speaker="x", alignment=word_times(["yes"], 10.1)),
    ]
    fixed = run(tmp_path, items)
    merged, other = fixed.kept
    [spoken] = merged.supervisions
    assert (merged.start, merged.duration, merged.preflight["parents"], other.id) == (10, 1.2, ["a", "b"], "other")
    assert (spoken.start, spoken.duration, spoken.text, spoken.speaker) == (0, 1.2, "Yes, right.", "x")
    assert [(word.symbol, word.start) for word in spoken.alignment["word"]] == [("yes", 10.1), ("right", 10.7)]
    assert fixed.result.gap_seconds == pytest.approx(0.1)


def test_short_cuts_pair_up_before_a_good_cut_is_touched(tmp_path):
    fixed = run(tmp_path, [cut("good", 0, 5), cut("a", 5, 0.6), cut("b", 5.6, 0.6), cut("fine", 6.2, 5)])
    assert fixed.spans == [(0, 5), (5, 6.2), (6.2, 11.2)]


def test_a_lone_short_cut_joins_the_neighbour_that_has_room(tmp_path):
    fixed = run(tmp_path, [cut("full", 0, 19.8), cut("a", 19.8, 0.5), cut("fine", 20.5, 5)])
    assert fixed.spans == [(0, 19.8), (19.8, 25.5)]


OTHER_CHANNEL = {"channel": 1, "recording": recording(channels=(0, 1))}


@pytest.mark.parametrize(
    "others",
    [
        pytest.param([cut("b", 10.5, 5, speaker="y")], id="speaker"),
        pytest.param([cut("b", 10.5, 5, language="Tamil")], id="language"),
        pytest.param([cut("b", 10.5, 5, rec="elsewhere")], id="recording"),
        pytest.param([cut("b", 10.5, 5, channel=1, fields=OTHER_CHANNEL)], id="channel"),
        pytest.param([cut("b", 11, 5)], id="room for a word between"),
        pytest.param([cut("b", 10.4, 5)], id="shared audio"),
        pytest.param([cut("b", 10.5, 5, None)], id="no transcript"),
        pytest.param([cut("b", 10.8, 5), cut("c", 10.55, 0.2, speaker="y")], id="another speaker between"),
        pytest.param([cut("b", 10.7, 5), cut("c", 2, 15, speaker="y")], id="another speaker throughout"),
        pytest.param([cut("b", 10.5, 5), cut("c", 10, 0.5)], id="the same audio twice"),
    ],
)
def test_cuts_that_must_not_be_merged(tmp_path, others):
    fixed = run(tmp_path, [cut("a", 10, 0.5), *others])
    assert fixed.reasons["a"] == "no_neighbour"
    assert fixed.result.merged.before.cuts == 0


def test_a_wider_gap_can_be_allowed(tmp_path):
    assert run(tmp_path, [cut("a", 10, 0.5), cut("b", 11, 5)], max_gap_seconds=0.5).spans == [(10, 16)]


def test_merging_respects_the_token_limit(tmp_path):
    fixed = run(tmp_path, [cut("a", 10, 0.5), cut("b", 10.5, 5)], max_cut_tokens=len(prose(5)) + 2)
    assert fixed.reasons == {"a": "no_neighbour"}


def test_a_short_cut_with_too_much_text_spoils_no_neighbour(tmp_path):
    fixed = run(tmp_path, [cut("a", 10, 0.5, prose(3)), cut("b", 10.5, 5), cut("c", 50, 5)])
    assert fixed.reasons == {"a": "text_too_long"}


def test_custom_fields_stay_where_they_agree_and_are_noted_where_not(tmp_path):
    items = [cut(n, t, 0.6, fields={"custom": {"set": "train", "wer": t}}) for n, t in (("a", 0), ("b", 0.6))]
    [merged] = run(tmp_path, items).kept
    note = {"parents": ["a", "b"], "cut_custom": [{"wer": 0}, {"wer": 0.6}]}
    assert merged.custom == {"set": "train", "preflight": note}


def test_text_without_spaces_gains_none(tmp_path):
    assert run(tmp_path, [cut("a", 0, 0.6, "好的。"), cut("b", 0.6, 0.6, "谢谢")]).texts == ["好的。谢谢"]


def test_neighbours_are_found_across_blocks_and_workers(tmp_path):
    firsts = [cut(f"a{n}", 0, 0.5, rec=f"r{n}") for n in range(4000)]
    seconds = [cut(f"b{n}", 0.5, 5, rec=f"r{n}") for n in range(4000)]
    fixed = run(tmp_path, firsts + seconds[::-1])
    assert [c.preflight["parents"] for c in fixed.kept] == [[f"a{n}", f"b{n}"] for n in range(4000)]
