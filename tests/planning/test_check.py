import json

import pytest
from builders import Cost, MiB, cut_dict, cut_set, heavy_tailed, shape_of, spoken, stock_sampler, write
from hypothesis import given, settings
from hypothesis import strategies as st
from lhotse import CutSet
from lhotse.cut import MixTrack

import preflight
from preflight import SamplerSettings
from preflight.memory.profile import Loaders

COST = Cost()
PROFILE = COST.profile()
CUTS = cut_set(spoken(heavy_tailed(800)))
CORPUS = preflight.scan(CUTS)


@st.composite
def any_settings(draw):
    kind = draw(st.sampled_from(["bucketing", "dynamic", "simple"]))
    return SamplerSettings(
        sampler=kind,
        max_duration=draw(st.sampled_from([20, 100, 333.3, 900])),
        max_cuts=draw(st.none() | st.integers(1, 40)),
        num_buckets=draw(st.integers(2, 30)),
        quadratic_duration=None if kind == "simple" else draw(st.sampled_from([None, 15.0])),
        concatenate_cuts=kind == "simple" and hasattr(MixTrack, "mute") and draw(st.booleans()),  # both since 1.33
        drop_last=draw(st.booleans()),
        world_size=draw(st.integers(1, 5)),
        seed=draw(st.integers(0, 99)),
    )


@settings(max_examples=60)
@given(any_settings())
def test_lhotse_never_passes_the_worst_batch_and_the_nearest_settings_are_safe(chosen):
    verdict = preflight.check(CORPUS, PROFILE, chosen, replay_epochs=1)
    ranks = [list(stock_sampler(CUTS, chosen, rank, seed=chosen.seed)) for rank in range(chosen.world_size)]
    peak = max((COST(shape_of(batch)) for batches in ranks for batch in batches), default=0)
    assert peak <= verdict.worst.peak_bytes or verdict.worst.fits and peak <= verdict.budget.usable_bytes
    served = {cut.id: cut.duration for batches in ranks for batch in batches for cut in batch}
    assert sum(served.values()) >= (1 - verdict.lost_share - 1e-9) * CORPUS.total_seconds
    assert len(served) <= len(CUTS) - verdict.never_sampled_cuts + chosen.world_size
    if not verdict.worst.fits:
        assert (verdict.replay.failed_at is not None) == (peak > verdict.budget.usable_bytes)
    if verdict.safe:
        assert sum(served.values()) >= 0.8 * CORPUS.total_seconds
    else:
        assert preflight.check(CORPUS, PROFILE, verdict.nearest.settings).safe


@pytest.mark.parametrize("kind", ["bucketing", "dynamic", "simple"])
def test_the_worst_batch_is_one_that_lhotse_emits(kind):
    chosen = SamplerSettings(sampler=kind, max_duration=500, shuffle=False)
    worst = preflight.check(CORPUS, PROFILE, chosen, replay_epochs=0).worst
    order = CutSet.from_cuts(CUTS[name] for name in (*worst.ids[1:], worst.ids[0]))
    more = {"duration_bins": list(stock_sampler(CUTS, chosen).duration_bins)} if kind == "bucketing" else {}
    emitted = shape_of(next(iter(stock_sampler(order, chosen, **more))))
    assert (emitted.cuts, emitted.seconds) == (worst.shape.cuts, worst.shape.seconds)


def test_buckets_that_never_fill_are_counted():
    chosen = SamplerSettings(max_duration=300, num_buckets=30, drop_last=True)
    verdict = preflight.check(CORPUS, COST.profile(9000 * MiB), chosen, max_cut_seconds=30)
    sampler = stock_sampler(CUTS.filter(lambda cut: cut.duration <= 30), chosen)
    ever = {cut.id for epoch in range(30) for batch in sampler.set_epoch(epoch) or sampler for cut in batch}
    assert [problem.kind for problem in verdict.problems] == ["buckets_never_fill"] and not verdict.safe
    assert not verdict.nearest.settings.drop_last
    assert verdict.never_sampled_cuts == len(CUTS) - len(ever) > 400


def test_an_unsafe_dev_set_makes_the_settings_unsafe():
    train = CORPUS.take(CORPUS.seconds < 10)
    chosen = SamplerSettings(max_duration=400)
    verdict = preflight.check(train, PROFILE, chosen, dev=CORPUS)
    assert preflight.check(train, PROFILE, chosen).safe and not verdict.safe and verdict.worst.fits
    assert preflight.check(train, PROFILE, verdict.nearest.settings, dev=CORPUS).safe


def test_an_oversized_cut_is_unsafe_whatever_else_is_wrong_with_it():
    corpus = preflight.scan(cut_set([*spoken([3.0] * 50), cut_dict("book", 19.0, "word " * 200_000)]))
    profile = COST.profile(limits=preflight.Limits(frames=preflight.FrameRule(rate=25)))
    verdict = preflight.check(corpus, profile, SamplerSettings(sampler="simple", max_duration=19))
    assert {problem.kind for problem in verdict.problems} == {"over_budget", "cuts_crash"}


@pytest.mark.parametrize(
    ("odd", "kind"), [(cut_dict("zero", 0.0, "a"), "cuts_crash"), (spoken([3.0])[0], "duplicate_ids")]
)
def test_an_empty_cut_or_a_repeated_id_is_unsafe(tmp_path, odd, kind):
    path, chosen = write(tmp_path / "c.jsonl", [*spoken([3.0] * 50), odd]), SamplerSettings(max_duration=20)
    assert [problem.kind for problem in preflight.check(path, PROFILE, chosen).problems] == [kind]
    assert preflight.check(path, PROFILE, chosen, min_cut_seconds=1).safe == (kind == "cuts_crash")


@pytest.mark.parametrize(
    "loaders", [Loaders(), Loaders(from_script=True, dev_buckets=None)], ids=["unknown", "follows"]
)
def test_the_flags_suit_a_dev_sampler_that_shares_num_buckets(loaders):
    dev_cuts = cut_set(spoken(heavy_tailed(11, seed=3)))
    profile, dev = COST.profile(loaders=loaders), preflight.scan(dev_cuts)
    assert preflight.plan(CORPUS, profile).num_buckets > 11
    flags = preflight.plan(CORPUS, profile, dev=dev).flags.settings
    assert max(COST(shape_of(batch)) for batch in stock_sampler(dev_cuts, flags)) <= 256 * MiB
    assert preflight.check(CORPUS, profile, flags, dev=dev).safe
    if loaders.from_script:
        verdict = preflight.check(CORPUS, profile, SamplerSettings(max_duration=20, num_buckets=50), dev=dev)
        assert not verdict.safe and preflight.check(CORPUS, profile, verdict.nearest.settings, dev=dev).safe


def test_a_dev_sampler_with_its_own_max_duration_does_not_limit_training():
    train, profile = (
        CORPUS.take(CORPUS.seconds < 10),
        COST.profile(loaders=Loaders(from_script=True, dev_max_duration=900)),
    )
    plan = preflight.plan(train, profile, dev=CORPUS)
    assert plan.max_duration == preflight.plan(train, profile).max_duration
    assert plan.validation.max_duration < plan.max_duration and plan.validation.flags.forecast.peak_bytes <= 256 * MiB


def test_a_script_that_saves_a_sampler_which_lhotse_cannot_save_is_unsafe(tmp_path):
    path, chosen = write(tmp_path / "c.jsonl", spoken([3.0] * 50)), SamplerSettings(max_duration=20)
    sampler = stock_sampler(CutSet.from_file(path), chosen)
    next(iter(sampler))
    try:
        saves = bool(sampler.state_dict())
    except Exception:
        saves = False
    assert preflight.check(path, COST.profile(loaders=Loaders(saves_sampler=True)), chosen).safe == saves
    verdict = preflight.check(path, PROFILE, chosen)
    assert verdict.safe and bool(verdict.notes) != saves


def test_the_command_judges_what_the_script_would_use_and_takes_no_option_in_vain(cli, tmp_path):
    COST.profile(loaders=Loaders(defaults={"drop_last": True, "max_duration": 100})).to_file(tmp_path / "p.json")
    start = ["check", write(tmp_path / "c.jsonl", spoken([3.0, 4.0] * 20)), "--profile", tmp_path / "p.json"]
    assert cli(*start).exit_code == 1 and cli(*start, "--drop-last", 0).exit_code == 0
    for unused in (["--num-samples", 5], ["--sampler", "simple", "--num-buckets", 5], ["--concatenate-cuts"]):
        result = cli(*start, *unused)
        assert result.exit_code == 2 and "is only for --sampler" in result.output
    for unused in ("--world-size", "--effective-batch-size"):
        assert cli("scan", start[1], unused, 2).exit_code == 2


def test_with_a_workload_the_verdict_is_confirmed():
    verdict = preflight.check(CORPUS, COST.workload(), SamplerSettings(max_duration=50), "cpu", "256MiB")
    assert verdict.safe and verdict.confirmed


def test_the_command_gates_a_job(cli, tmp_path):
    PROFILE.to_file(tmp_path / "p.json")
    start = ["check", write(tmp_path / "c.jsonl", spoken(heavy_tailed(800))), "--profile", tmp_path / "p.json"]
    start += ["--num-buckets", 3]
    unsafe = cli(*start, "--max-duration", 600, "--drop-last", "--json")
    document = json.loads(unsafe.stdout)
    assert unsafe.exit_code == 1 and document["settings"]["drop_last"] and document["worst"]["ids"]
    safe = cli(*start, "--max-duration", document["nearest"]["settings"]["max_duration"], "--drop-last", 0)
    assert safe.exit_code == 0 and safe.output.startswith("Safe:")
    for bad in ([], ["--max-duration", 9, "--num-buckets", 900], ["--max-duration", "nan"]):
        assert cli(*start, *bad).exit_code == 2
