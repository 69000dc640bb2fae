"""Cuts that stop training are repaired where no word can be lost or gained, and otherwise set aside by name."""

import random

import numpy as np
import pytest
import soundfile
from builders import Cost
from fix_manifests import cut, prose, recording, run, supervision, text_of, word_times, write
from lhotse import CutSet, Fbank, MonoCut, NumpyFilesWriter, Recording, SupervisionSegment
from lhotse.dataset import K2SpeechRecognitionDataset, OnTheFlyFeatures, PrecomputedFeatures

import preflight
from preflight.planning.faults import Traits


def spoken(start, seconds, name="s", **fields):
    return supervision(name, start, seconds, prose(abs(seconds), name), **fields)


def shapes(cuts):
    return [(round(c.start, 3), round(c.end, 3), [(s.start, s.duration) for s in c.supervisions]) for c in cuts]


def test_a_supervision_that_is_short_through_rounding_is_stretched(tmp_path):
    items = [cut("a", 0, 5.006, supervisions=[spoken(0, 5)]), cut("padded", 10, 8, supervisions=[spoken(0, 5)])]
    assert shapes(run(tmp_path, items).kept) == [(0, 5.006, [(0, 5.006)]), (10, 18, [(0, 5)])]


def test_audio_that_could_hold_a_word_is_not_claimed_by_the_supervision(tmp_path):
    fixed = run(tmp_path, [cut("a", 10, 8, supervisions=[spoken(0.2, 5)])], one_supervision=True)
    assert shapes(fixed.kept) == [(10, 15.2, [(0, 5.2)])] and shapes(fixed.aside) == [(15.2, 18, [])]
    assert list(fixed.reasons.values()) == ["no_text"]


def test_several_supervisions_are_parted_and_short_ones_joined(tmp_path):
    parts = [spoken(0, 4, "a", speaker="x"), spoken(4.2, 0.5, "b", speaker="x"), spoken(4.9, 3, "c", speaker="y")]
    parts += [spoken(9, 3, "d"), spoken(11, 3, "e")]
    item = cut("talk", 0, 14, supervisions=parts)
    assert run(tmp_path, [item]).result.unchanged.cuts == 1
    fixed = run(tmp_path, [item], one_supervision=True)
    assert shapes(fixed.kept) == [(0, 4.8, [(0, 4.8)]), (4.8, 7.9, [(0, 3.1)])]
    assert fixed.texts == [f"{prose(4, 'a')} {prose(0.5, 'b')}", prose(3, "c")]
    assert list(fixed.reasons.values()) == ["no_text", "several_supervisions"]
    assert all(piece.preflight["parents"] == ["talk"] for piece in fixed.kept + fixed.aside)


def test_a_start_counted_from_the_recording_is_corrected(tmp_path):
    assert shapes(run(tmp_path, [cut("a", 2, 9, supervisions=[spoken(2, 9)])]).kept) == [(2, 11, [(0, 9)])]


def test_windows_end_up_with_each_supervision_once(tmp_path):
    parts = [spoken(6 * n, 6, f"s{n}") for n in range(8)]
    whole = CutSet.from_file(write(tmp_path / "whole.jsonl", [cut("talk", 0, 48, supervisions=parts)]))
    fixed = run(tmp_path, whole.cut_into_windows(10).to_eager())
    assert " ".join(fixed.texts) == " ".join(part["text"] for part in parts)
    assert [(c.start + s.start, s.duration) for c in fixed.kept for s in c.supervisions] == [
        (6 * n, 6) for n in range(8)
    ]
    assert set(fixed.reasons.values()) == {"supervision_outside_cut"} and fixed.result.resized_seconds == 6
    assert not run(tmp_path, CutSet.from_cuts(fixed.aside)).kept


@pytest.mark.parametrize(
    "item, kept",
    [
        (cut("a", 95, 8, supervisions=[spoken(0, 4)]), [(95, 100, [(0, 4)])]),
        (cut("a", 95, 8, prose(4), alignment=word_times(prose(4).split(), 95)), [(95, 100, [(0, 5)])]),
        (cut("a", 95, 8), []),
        (cut("a", 105, 8), []),
    ],
    ids=["text ends in time", "words end in time", "words may be missing", "no audio at all"],
)
def test_a_cut_past_its_recording_is_shortened_only_if_no_word_is_lost(tmp_path, item, kept):
    fixed = run(tmp_path, [item | {"recording": recording(seconds=100.0)}])
    assert shapes(fixed.kept) == kept and fixed.reasons == ({} if kept else {"a": "past_source"})


@pytest.fixture(scope="module")
def featured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("featured")
    soundfile.write(folder / "talk.wav", np.random.default_rng(0).normal(0, 0.1, 16000 * 60), 16000)
    with NumpyFilesWriter(folder / "features") as storage:
        return Recording.from_file(folder / "talk.wav").to_cut().compute_and_store_features(Fbank(), storage)


def faulty_cuts(rng, whole, with_features):
    cuts = []
    for number in range(40):
        start, seconds = round(rng.uniform(0, 45), 2), round(rng.uniform(2, 9), rng.choice([2, 3]))
        kind = (
            rng.choice(["short", "padded", "out", "late", "several", "past", "none", "null"]) if number % 3 == 0 else ""
        )
        start = round(60 - seconds + rng.choice([0.03, 0.2, 0.6, 3]), 2) if kind == "past" else start
        spans = {
            "short": [(0, seconds - 0.006)],
            "padded": [(rng.choice([0, 0.1, 0.5]), seconds - 1)],
            "out": [(rng.choice([0, -0.5]), seconds + rng.choice([0.01, 1, 12]))],
            "late": [(start, seconds)],
            "several": [(0, seconds / 2), (seconds / 2 + rng.choice([-0.3, 0, 0.1, 0.6]), seconds / 4)],
            "none": [],
        }.get(kind, [(0, seconds)])
        parts = [
            SupervisionSegment(
                f"s{number}-{n}", "talk", at, round(length, 8), text=None if kind == "null" else prose(length)
            )
            for n, (at, length) in enumerate(spans)
        ]
        features = whole.features if with_features else None
        cuts.append(MonoCut(f"c{number}", start, seconds, 0, parts, features, whole.recording))
    return CutSet.from_cuts(cuts)


@pytest.mark.parametrize("seed", range(12))
def test_fix_agrees_with_the_plan_and_lhotse_loads_the_result(tmp_path, featured, seed):
    cuts = faulty_cuts(random.Random(seed), featured, seed % 2)
    corpus = preflight.scan(cuts)
    plan = preflight.plan(corpus, Cost().profile())
    fixed = run(tmp_path, cuts, plan=plan, max_gap_seconds=0.3)
    touched = {name for c in fixed.kept if c.custom for name in c.preflight.get("parents", [c.id])}
    planned = {name for name, is_kept in zip(corpus.ids, plan.keep.keeps(Traits.of(corpus))) if is_kept}
    assert {c.id for c in fixed.kept if not c.custom} == planned and len(planned) == plan.kept_cuts and touched
    assert sorted(text_of(c) for c in fixed.kept + fixed.aside if c.id in planned) == sorted(
        text_of(cuts[n]) for n in planned
    )

    served = [c for batch in plan.sampler(CutSet.from_cuts(fixed.kept)) for c in batch]
    assert sorted(c.id for c in served) == sorted(c.id for c in fixed.kept)
    dataset = K2SpeechRecognitionDataset(
        input_strategy=PrecomputedFeatures() if seed % 2 else OnTheFlyFeatures(Fbank())
    )
    for one in [c for c in fixed.kept if c.custom]:  # Zipformer takes the supervision's length for the input's
        batch = dataset[CutSet.from_cuts([one])]
        assert batch["supervisions"]["num_frames"].tolist() == [batch["inputs"].shape[1]]
