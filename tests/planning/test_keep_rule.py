"""One keep rule: the plan, both samplers, fix and the printed filter agree on every cut."""

import json

import numpy as np
import pytest
from builders import Cost, MiB, cut_dict, cut_set, heavy_tailed, sentence, spoken, write
from lhotse import CutSet

import preflight
from preflight import FrameRule, Limits, SamplerSettings
from preflight.report.paste import filter_code

COST = Cost()


def tokenize(text):
    return [ord(letter) for letter in text]


def with_supervision(cut, **changes):
    return cut | {"supervisions": [cut["supervisions"][0] | changes]}


def with_features(cut, **changes):
    return cut | {"features": cut["features"] | changes}


def in_two(cut):
    half = with_supervision(cut, duration=cut["duration"] / 2)["supervisions"][0]
    return cut | {"supervisions": [half, half | {"id": f"{cut['id']}-b", "start": cut["duration"] / 2}]}


def without_text(cut):
    return cut | {"supervisions": [{key: value for key, value in cut["supervisions"][0].items() if key != "text"}]}


SPOILED = {
    "supervision_outside_cut": lambda cut: with_supervision(cut, duration=cut["duration"] + 0.4),
    "no_supervision": lambda cut: cut | {"supervisions": []},
    "several_supervisions": in_two,
    "no_text": without_text,
    "short_supervision": lambda cut: with_supervision(cut, duration=cut["duration"] - 0.006),
    "inconsistent": lambda cut: with_supervision(cut, recording_id="another"),
    "past_source": lambda cut: with_features(cut, duration=cut["duration"] / 2, num_frames=round(cut["duration"] * 50)),
    "other_features": lambda cut: with_features(cut, num_features=40),
    "label_past_vocabulary": lambda cut: with_supervision(cut, text="த" + cut["supervisions"][0]["text"]),
}
ODD = [
    lambda cut: with_supervision(cut, text=""),
    lambda cut: with_supervision(cut, start=-0.3),
    lambda cut: with_supervision(cut, duration=cut["duration"] + 0.001),
    lambda cut: with_supervision(cut, duration=cut["duration"] - 0.003),
    lambda cut: with_supervision(cut, text="aa " * int(cut["duration"] * 7 + 1)),
    lambda cut: with_supervision(cut, text=sentence(3000)),
    lambda cut: cut_dict(cut["id"], 162.26, sentence(90)),
    lambda cut: cut_dict(cut["id"], 60.0, sentence(3900)),
]


def ids(batches):
    return {cut.id for batch in batches for cut in batch}


def printed_filter(plan, cuts):
    scope = {"cuts": cuts, "tokenize": tokenize}
    exec(filter_code("cuts", plan.keep, plan.token_unit), scope)
    return ids([scope["cuts"]])


def planned(rows, limits=None, memory=256, **options):
    corpus = preflight.scan(cut_set(rows), tokenizer=tokenize)
    return preflight.plan(corpus, COST.profile(memory * MiB, limits, unit=corpus.token_unit), **options)


@pytest.mark.parametrize("seed", range(30))
def test_everything_agrees_on_every_cut(tmp_path, seed):
    random = np.random.default_rng(seed)
    pick = lambda *options: options[random.integers(len(options))]  # noqa: E731
    rows = spoken(heavy_tailed(300, seed, longest=300), seed)
    for row in random.choice(len(rows), pick(2, 5, 30), replace=False):
        rows[row] = pick(*SPOILED.values(), *ODD)(rows[row])
    limits = Limits(
        min_cut_seconds=pick(0, 1.5),
        max_cut_seconds=pick(None, 30, 200),
        max_tokens=pick(None, 250),
        frames=pick(None, FrameRule(offset=13, stride=4), FrameRule(stride=4, count_repeats=True)),
        vocabulary=pick(None, 128),
        supervisions=pick("auto", "auto", "any", "inside", "one", "one_whole"),
    )
    plan = planned(rows, limits, pick(24, 48, 256), min_cut_seconds=pick(None, 2), max_cut_seconds=pick(None, None, 25))
    kept = {row["id"] for row in rows} - {name for found in plan.dropped for name in found.ids}
    assert len(kept) == plan.kept_cuts == len(rows) - sum(found.count for found in plan.dropped)

    path, batch_sampler = write(tmp_path / "cuts.jsonl", rows), plan.batch_sampler(plan.corpus)
    plan.to_file(tmp_path / "plan.json")
    plan, cuts = preflight.Plan.from_file(tmp_path / "plan.json"), CutSet.from_file(path)
    assert ids(plan.sampler(cuts, tokenizer=tokenize)) == kept
    assert {rows[row]["id"] for batch in batch_sampler for row in batch} == kept
    assert printed_filter(plan, cuts) == kept

    preflight.fix(path, tmp_path / "fixed.jsonl", plan=plan, tokenizer=tokenize)
    fixed = [json.loads(line) for line in (tmp_path / "fixed.jsonl").read_text().splitlines()]
    untouched = {row["id"] for row in fixed if row in rows}
    merged = {name for row in fixed for name in row.get("custom", {}).get("preflight", {}).get("parents", ())}
    assert untouched == kept - merged  # a kept cut is touched only to take in a short neighbour
    sampler = plan.sampler(CutSet.from_file(tmp_path / "fixed.jsonl"), tokenizer=tokenize)
    assert ids(sampler) == {row["id"] for row in fixed}
    assert not kept & {cut.id for cut in CutSet.from_jsonl_lazy(tmp_path / "fixed.set-aside.jsonl.gz")}


@pytest.mark.parametrize("kind", SPOILED)
def test_a_cut_that_crashes_is_dropped_by_name_and_makes_check_unsafe(kind):
    rows = spoken(np.linspace(2, 12, 200).round(2))
    rows[100] = SPOILED[kind](rows[100])
    plan = planned(rows, Limits(vocabulary=128))
    assert [(found.kind, found.ids) for found in plan.dropped] == [(kind, ("cut-100",))]
    for batch in plan.sampler(cut_set(rows), tokenizer=tokenize):
        assert "cut-100" not in batch

    corpus, settings = plan.corpus, SamplerSettings(max_duration=30)
    verdict = preflight.check(corpus, plan.profile, settings)
    assert not verdict.safe and [problem.kind for problem in verdict.problems] == ["cuts_crash"]
    assert preflight.check(corpus, plan.profile, settings, filtered=True).safe
    clean = corpus.take(np.arange(100))
    assert preflight.check(clean, plan.profile, settings).safe
    assert not preflight.check(clean, plan.profile, settings, dev=corpus).safe
    assert preflight.plan(clean, plan.profile, dev=corpus).validation.dropped[0].kind == kind


def test_a_corpus_for_diarization_or_tagging_keeps_such_cuts():
    rows = [without_text(cut) for cut in spoken(np.linspace(2, 12, 200).round(2))]
    for row, kind in enumerate(
        ["supervision_outside_cut", "no_supervision", "several_supervisions", "short_supervision"]
    ):
        rows[row] = SPOILED[kind](rows[row])
    assert planned(rows).kept_cuts == 200


def test_long_form_cuts_are_kept_unless_the_model_says_one_supervision():
    rows = [in_two(cut) if row % 4 else cut for row, cut in enumerate(spoken(np.linspace(2, 12, 200).round(2)))]
    assert planned(rows).kept_cuts == 200 and planned(rows, Limits(supervisions="one")).kept_cuts == 50


class TestBrokenCuts:
    ROWS = spoken(np.random.default_rng(0).uniform(2, 20, 3000).round(2))

    @pytest.mark.parametrize(
        ("broken", "kind"),
        [
            (cut_dict("x", 162.26, sentence(90)), "long_with_little_text"),
            (cut_dict("x", 8.0, sentence(3900)), "short_with_much_text"),
        ],
    )
    def test_one_does_not_set_the_batch_size(self, broken, kind):
        clean, plan = planned(self.ROWS), planned([*self.ROWS, broken])
        assert [(found.kind, found.ids) for found in plan.dropped] == [(kind, ("x",))]
        assert plan.max_duration == clean.max_duration
        kept = planned([*self.ROWS, broken], keep_broken_cuts=True)
        assert plan.dropped[0].facts["max_duration_if_kept"] == kept.max_duration
        assert not kept.dropped and kept.max_duration < 0.9 * clean.max_duration

    def test_one_that_costs_little_stays(self):
        assert not planned([*self.ROWS, cut_dict("x", 20.5, "a b"), cut_dict("y", 10.0, "a b")]).dropped

    def test_a_sound_long_cut_stays_and_one_that_was_not_scanned_is_served(self):
        sound, broken = cut_dict("sound", 100.0, sentence(1400)), cut_dict("x", 162.26, sentence(90))
        assert not planned([*self.ROWS, sound]).dropped
        sampler = planned([*self.ROWS, broken]).sampler(cut_set([sound, broken]), tokenizer=tokenize)
        assert ids(sampler) == {"sound"}


@pytest.mark.parametrize(
    ("change", "limits", "said"),
    [
        ({"frame_shift": 0.005}, Limits(frames=FrameRule(stride=4)), "every 5 ms"),
        ({"frame_shift": 0.02}, Limits(frame_shift=0.01), "every 20 ms"),
        ({"num_features": 128}, Limits(num_features=80), "128 features"),
    ],
)
def test_features_that_the_step_does_not_imitate_are_refused(change, limits, said):
    rows = spoken([2.0, 3.0, 4.0])
    assert planned(rows, limits).kept_cuts == 3
    with pytest.raises(preflight.InputError, match=said):
        planned([with_features(row, **change) for row in rows], limits)


def test_audio_at_another_rate_is_refused_unless_it_is_resampled():
    source = {"type": "file", "channels": [0], "source": "a.wav"}
    recording = {"id": "a", "sources": [source], "sampling_rate": 48000, "num_samples": 96000, "duration": 2.0}
    rows, frames = [cut_dict("a", 2.0, "a fox", features=False, recording=recording)], FrameRule(rate=16000, stride=320)
    with pytest.raises(preflight.InputError, match="48000 Hz.*resample"):
        planned(rows, Limits(frames=frames))
    assert planned(rows, Limits(frames=frames, resamples=True)).kept_cuts == 1
