import json

import pytest
from fix_manifests import content, cut, prose, recording, run, supervision, text_of, word_times
from lhotse import CutSet, validate
from places import SHARED

from preflight.repair.words import Words, count_words

EARNINGS = SHARED / "data/earnings21_long_aligned.jsonl.gz"


def test_splits_between_supervisions_and_keeps_them_whole(tmp_path):
    parts = [supervision(f"s{n}", 13 * n, 12, prose(12, f"s{n}"), speaker=str(n)) for n in range(3)]
    fixed = run(tmp_path, [cut("long", 100, 38, supervisions=parts[::-1])])
    assert fixed.spans == [(100, 112.5), (112.5, 125.5), (125.5, 138)]
    found = [(s.id, s.speaker, c.start + s.start, s.duration) for c in fixed.kept for s in c.supervisions]
    assert found == [("s0", "0", 100, 12), ("s1", "1", 113, 12), ("s2", "2", 126, 12)]
    assert fixed.result.split_by == {"supervisions": 1}
    assert all(c.id.startswith("long-part") and c.preflight["parents"] == ["long"] for c in fixed.kept)


def test_overlapping_speakers_stay_together(tmp_path):
    parts = [supervision(n, start, 9, prose(9, n)) for n, start in (("a", 0), ("b", 8), ("c", 18))]
    fixed = run(tmp_path, [cut("long", 0, 27, supervisions=parts)])
    assert [[s.id for s in c.supervisions] for c in fixed.kept] == [["a", "b"], ["c"]]


def test_a_supervision_as_long_as_the_limit_is_cut_out_exactly(tmp_path):
    parts = [supervision("a", 0, 5, prose(5)), supervision("b", 5.5, 20, prose(20)), supervision("c", 26, 4, prose(4))]
    assert run(tmp_path, [cut("long", 0, 30, supervisions=parts)]).spans == [(0, 5.5), (5.5, 25.5), (25.5, 30)]


def test_only_the_supervision_without_evidence_is_set_aside(tmp_path):
    parts = [supervision("a", 0, 8, prose(8)), supervision("b", 8, 30, prose(30)), supervision("c", 38, 8, prose(8))]
    fixed = run(tmp_path, [cut("long", 0, 46, supervisions=parts)])
    assert fixed.spans == [(0, 8), (38, 46)]
    [aside] = fixed.aside
    assert (aside.start, text_of(aside), aside.preflight["reason"]) == (8, prose(30), "no_evidence")


def test_a_long_stretch_without_words_is_accounted_for(tmp_path):
    parts = [supervision("a", 0, 8, prose(8)), supervision("b", 200, 0.4, "yes")]
    fixed = run(tmp_path, [cut("long", 0, 300, supervisions=parts)])
    assert fixed.texts == [prose(8), "yes"]
    assert set(fixed.reasons.values()) == {"no_text"}
    assert sum(c.duration for c in fixed.kept + fixed.aside) == pytest.approx(300)


def test_transcribed_audio_is_never_split_by_guesswork(tmp_path):
    item = cut("long", 0, 30, fields={"custom": {"topic": "rain"}})
    fixed = run(tmp_path, [item])
    assert not fixed.kept
    written = json.loads(content(fixed.result.set_aside_path))
    assert written["custom"].pop("preflight")["reason"] == "no_evidence"
    assert written == item


def test_partial_times_keep_punctuation_numerals_and_untimed_words(tmp_path):
    first = f"{prose(10)} Sales rose 5.1%, to $2.25 a share."
    second = f'"Costs" -- R&D (mostly) -- fell {prose(10, "v")}!'
    times = {"word": [["SALES", 110, 0.4], ["SHARE", 113.5, 0.4], ["COSTS", 114.1, 0.4]]}
    fixed = run(tmp_path, [cut("long", 100, 28, f"{first}  {second}", alignment=times)])
    assert fixed.texts == [first, second]
    assert fixed.spans == [(100, 114), (114, 128)]
    assert [[w.symbol for w in c.supervisions[0].alignment["word"]] for c in fixed.kept] == [
        ["SALES", "SHARE"],
        ["COSTS"],
    ]


@pytest.mark.parametrize(
    "middle, symbols",
    [
        ("alpha untimed beta", ["alpha", "beta"]),
        ("alpha & beta", ["alpha", "beta"]),
        ("alpha-beta", ["alpha", "beta"]),
        ("alpha beta then alpha beta", ["alpha", "beta"]),
        ("alpha beta", ["alpha", "<unk>", "beta"]),
        ("alpha beta", ["gamma", "delta"]),
    ],
)
def test_no_split_where_a_word_could_be_on_either_side(tmp_path, middle, symbols):
    item = cut("long", 0, 28, f"{prose(13)} {middle} {prose(13, 'v')}", alignment=word_times(symbols, 13, length=0.45))
    assert run(tmp_path, [item]).reasons == {"long": "no_evidence"}


@pytest.mark.parametrize("origin", [0, 500])
def test_times_count_from_the_recording_or_from_the_cut(tmp_path, origin):
    fixed = run(tmp_path, [cut("long", 500, 30, alignment=word_times(prose(30).split(), origin))])
    for piece in fixed.kept:
        words = piece.supervisions[0].alignment["word"]
        assert [word.symbol for word in words] == text_of(piece).split()
        assert piece.start <= words[0].start and words[-1].end <= piece.end
    assert len(fixed.kept) == 2


def test_times_of_other_audio_are_no_evidence(tmp_path):
    item = cut("long", 500, 30, alignment=word_times(prose(30).split(), 200))
    assert run(tmp_path, [item]).reasons == {"long": "no_evidence"}


def test_symbols_spelled_unlike_the_text_and_silences_are_passed_over(tmp_path):
    words = prose(30).split()
    times = word_times(["", "TWENTY", *[word.upper() for word in words[2:-1]], "<eps>"], 0)
    fixed = run(tmp_path, [cut("long", 0, 30, " ".join(["20", *words[2:-1]]), alignment=times)])
    assert len(fixed.kept) == 2


@pytest.mark.parametrize(
    "first, second, size",
    [
        ("今天天气很好我们一起去公园散步吧。", "「他说明年要到北京学习音乐理论」", 2),
        ("きょうはとてもいいてんきですね。", "アシタハアメガフルソウデスヨ", 1),
    ],
)
def test_scripts_without_spaces(tmp_path, first, second, size):
    letters = [char for char in first + second if char.isalpha()]
    symbols = ["".join(letters[n : n + size]) for n in range(0, len(letters), size)]
    fixed = run(tmp_path, [cut("long", 0, 30, first + second, alignment=word_times(symbols, 0, 30 / len(symbols)))])
    assert fixed.texts == [first, second]
    assert fixed.result.read.words == fixed.result.written.words == len(letters)


def test_combining_marks_stay_with_their_letters():
    assert Words("தமிழ் மொழி, don’t").spellings() == ["தமிழ்", "மொழி", "don’t"]
    assert Words("ที่นี่").spellings() == ["ที่", "นี่"]
    assert count_words("GPU很快。 - ok") == 5


def test_prefers_a_sentence_end_and_a_pause(tmp_path):
    words = prose(30).split()
    words[23] += "."
    assert run(tmp_path, [cut("a", 0, 30, " ".join(words), timed=True)]).texts[0].endswith(".")
    times = word_times(prose(30).split(), 0)
    times["word"][35][2] = 0.05
    assert run(tmp_path, [cut("a", 0, 30, alignment=times)]).texts[0].endswith("w035x")


def test_leaves_no_sliver(tmp_path):
    text = "Yes. " + prose(20)
    fixed = run(tmp_path, [cut("a", 0, 20.5, text, timed=True)], min_cut_seconds=0)
    assert len(fixed.kept) == 2 and min(c.duration for c in fixed.kept) > 5


@pytest.mark.parametrize("tokenizer", [None, lambda text: ["<s>", *text.split(), "</s>"]])
def test_respects_the_token_limit(tmp_path, tokenizer):
    limit = 12 if tokenizer else 59  # ten words either way
    fixed = run(tmp_path, [cut("a", 0, 15, timed=True)], max_cut_tokens=limit, tokenizer=tokenizer)
    assert [len(text.split()) for text in fixed.texts] == [10, 10, 10]


def test_an_hour_with_one_untimed_passage_loses_only_that(tmp_path):
    item = cut("hour", 0, 3600, timed=True)
    del item["supervisions"][0]["alignment"]["word"][1000:1060]
    fixed = run(tmp_path, [item])
    assert list(fixed.reasons.values()) == ["no_evidence"] and fixed.aside[0].duration < 32
    pieces = sorted(fixed.kept + fixed.aside, key=lambda piece: piece.start)
    assert " ".join(map(text_of, pieces)) == prose(3600)


def test_audio_without_text_gets_balanced_windows_and_keeps_its_labels(tmp_path):
    label = supervision("dog", 10, 10, None, custom={"event": "bark"})
    fixed = run(tmp_path, [cut("a", 0, 45, supervisions=[label]), cut("b", 0, 41, supervisions=[])])
    assert [round(c.duration, 2) for c in fixed.kept] == [15, 15, 15, 13.67, 13.67, 13.67]
    labels = [[(s.start, s.duration, s.event) for s in c.supervisions] for c in fixed.kept[:3]]
    assert labels == [[(10, 5, "bark")], [(0, 5, "bark")], []]


def test_a_remainder_too_short_for_a_window_is_set_aside(tmp_path):
    fixed = run(tmp_path, [cut("a", 0, 25, supervisions=[])], min_cut_seconds=15)
    assert fixed.spans == [(0, 20)] and [c.duration for c in fixed.aside] == [5]


def test_multi_channel_cuts_split_too(tmp_path):
    fields = {"type": "MultiCut", "channel": [0, 1], "recording": recording(channels=(0, 1))}
    fixed = run(tmp_path, [cut("a", 0, 30, timed=True, channel=[0, 1], fields=fields)])
    assert [c.channel for c in fixed.kept] == [[0, 1], [0, 1]]


def test_text_that_does_not_match_its_audio_is_set_aside(tmp_path):
    items = [cut(f"ok{n}", 10 * n, 5) for n in range(5)]
    items += [cut("slow", 100, 25, "only three words", timed=True), cut("fast", 200, 2, prose(40))]
    items += [cut("sparse", 300, 162.26, prose(9)), cut("terse", 500, 8, "Okay.")]
    items += [cut("window", 600, 10, supervisions=[supervision("all", 0, 30, prose(30))])]
    expected = {"fast": "text_too_long", "sparse": "text_too_short", "window": "supervision_outside_cut"}
    assert run(tmp_path, items).reasons == {**expected, "slow": "text_too_short"}
    assert run(tmp_path, items, max_cut_seconds=200).reasons == expected


def test_a_supervision_that_sticks_out_through_rounding_is_trimmed(tmp_path):
    fixed = run(tmp_path, [cut("a", 0, 5, supervisions=[supervision("a", 0, 5.01, prose(5))])])
    assert (fixed.kept[0].id, fixed.kept[0].supervisions[0].duration, fixed.result.trimmed.after.cuts) == ("a", 5, 1)


@pytest.mark.skipif(not EARNINGS.exists(), reason="Earnings-21 is not beside the checkout")
def test_earnings21(tmp_path):
    fixed = run(tmp_path, EARNINGS, drop_fields=["hyp"])
    assert fixed.result.split.before.cuts >= 445
    texts = {}
    for piece in fixed.kept + fixed.aside:
        texts.setdefault(piece.preflight.get("parents", [piece.id])[0], []).extend(text_of(piece).split())
    assert texts == {parent.id: text_of(parent).split() for parent in CutSet.from_file(EARNINGS)}
    assert sum(map(len, texts.values())) == fixed.result.read.words == 27_007
    for piece in fixed.kept:
        validate(piece)
        assert 1 <= piece.duration <= 20
        for word in piece.supervisions[0].alignment["word"]:
            assert piece.start <= word.start + word.duration / 2 <= piece.end
