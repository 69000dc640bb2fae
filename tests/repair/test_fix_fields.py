"""Custom fields: labels are copied, measures are taken again, and text is divided and joined with the transcript."""

import pytest
from fix_manifests import cut, prose, run, supervision, text_of

from preflight.report.repair import fix_text

GERMAN = prose(30, "Wort")


@pytest.mark.parametrize(
    "custom",
    [
        {"translation": GERMAN},
        {"translated_text": {"de": GERMAN}},
        {"translation": {"id": GERMAN}},
        {"de": GERMAN},
        {"zh": "今天天气很好我们一起去公园"},
        {"answer": "B"},
        {"tokens": list(range(90))},
        {"texts": [prose(30), GERMAN]},
    ],
    ids=str,
)
@pytest.mark.parametrize("owner", ["supervision", "cut"])
def test_text_that_cannot_be_divided_sets_the_cut_aside(tmp_path, custom, owner):
    where = {"custom": custom} if owner == "supervision" else {"fields": {"custom": custom}}
    fixed = run(tmp_path, [cut("a", 0, 30, timed=True, **where), cut("fine", 40, 5, **where)])
    assert fixed.reasons == {"a": "undividable_text"} and [c.id for c in fixed.kept] == ["fine"]
    assert fixed.aside[0].preflight["detail"] == next(iter(custom))


def test_such_a_cut_is_not_aligned_in_vain(tmp_path):
    fixed = run(tmp_path, [cut("a", 0, 30, custom={"translation": GERMAN})], align=str(tmp_path / "no-model"))
    assert fixed.reasons == {"a": "undividable_text"} and "--drop-field translation" in fix_text(fixed.result)


def test_the_user_may_copy_or_drop_it(tmp_path):
    items = [cut("a", 0, 30, timed=True, custom={"blurb": "a talk about the weather", "hyp": GERMAN})]
    fixed = run(tmp_path, items, copy_fields=["blurb"], drop_fields="hyp")
    assert [c.supervisions[0].custom for c in fixed.kept] == [{"blurb": "a talk about the weather"}] * 2
    assert fixed.result.copied_fields == ("blurb",)


def test_labels_are_copied(tmp_path):
    custom = {"title": "A Tale of Two Cities", "age": 40, "target_lang": "de", "text_path": "a b c d.txt", "set": "x"}
    fixed = run(tmp_path, [cut("a", 0, 30, timed=True, custom=custom)])
    assert [c.supervisions[0].custom for c in fixed.kept] == [custom] * 2


def test_other_spellings_of_the_transcript_are_divided_with_it(tmp_path):
    def spelled(text):
        return text.upper().replace("W029X", "twenty nine").replace("W030X", "thirty,")

    words = prose(30).split()
    custom = {"raw": spelled(prose(30)), "texts": [prose(30), prose(30).title()], "words": words, "prompt": prose(30)}
    fixed = run(tmp_path, [cut("a", 0, 30, timed=True, fields={"custom": {"orig": prose(30)}}, custom=custom)])
    assert len(fixed.kept) == 2
    for piece, text in zip(fixed.kept, fixed.texts):
        expected = {"raw": spelled(text), "texts": [text, text.title()], "words": text.split(), "prompt": text}
        assert (piece.supervisions[0].custom, piece.orig) == (expected, text)


def test_each_supervision_takes_its_own_translation_along(tmp_path):
    parts = [supervision(f"s{n}", 13 * n, 12, prose(12), custom={"translation": prose(9, f"t{n}")}) for n in range(3)]
    fixed = run(tmp_path, [cut("long", 0, 38, supervisions=parts)])
    assert [s.translation for c in fixed.kept for s in c.supervisions] == [prose(9, f"t{n}") for n in range(3)]


def test_a_caption_is_not_repeated_in_every_window(tmp_path):
    caption = supervision("a", 0, 45, None, custom={"caption": "a dog barks twice"})
    assert run(tmp_path, [cut("a", 0, 45, supervisions=[caption])]).reasons == {"a": "undividable_text"}


def test_a_timed_phrase_stays_in_one_piece(tmp_path):
    item = cut("a", 0, 30, timed=True)
    words = prose(30).split()
    item["supervisions"][0]["alignment"]["phrase"] = [[" ".join(words[:24]), 0, 11.9], [" ".join(words[24:]), 12, 17.9]]
    for piece in run(tmp_path, [item]).kept:
        assert [phrase.symbol for phrase in piece.supervisions[0].alignment["phrase"]] == [text_of(piece)]


def test_measures_are_taken_again(tmp_path):
    custom = {"num_samples": 480_000, "n_words": 60, "start_ms": 100_000, "end_ms": 130_000, "total_duration": 30}
    fixed = run(tmp_path, [cut("a", 100, 30, timed=True, custom=custom)])
    for piece in fixed.kept:
        assert piece.supervisions[0].custom == {
            "num_samples": piece.num_samples,
            "n_words": len(text_of(piece).split()),
            "start_ms": round(1000 * piece.start),
            "end_ms": round(1000 * piece.end),
            "total_duration": 30,
        }


@pytest.mark.parametrize(
    "first, second, joined",
    [
        ({"translation": "Ja."}, {"translation": "Ja."}, {"translation": "Ja. Ja."}),
        (
            {"translated_text": {"de": "Ja,"}},
            {"translated_text": {"de": "gut."}},
            {"translated_text": {"de": "Ja, gut."}},
        ),
        ({"words": ["yes"]}, {"words": ["good"]}, {"words": ["yes", "good"]}),
        ({"num_samples": 9600}, {"num_samples": 9600}, {"num_samples": 19200}),
        ({"translation": "Ja."}, {}, None),
        ({"de": "Ja."}, {"de": "Gut."}, None),
        ({"tokens": [1, 5, 2]}, {"tokens": [1, 6, 2]}, None),
    ],
    ids=str,
)
def test_a_merge_joins_text_or_does_not_happen(tmp_path, first, second, joined):
    fixed = run(tmp_path, [cut("a", 0, 0.6, "yes", custom=first), cut("b", 0.6, 0.6, "good", custom=second)])
    assert [c.supervisions[0].custom for c in fixed.kept] == ([joined] if joined else [])
    assert [c.supervisions[0].custom or {} for c in fixed.aside] == ([] if joined else [first, second])
