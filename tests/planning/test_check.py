import json

import pytest
from builders import Cost, MiB, cut_set, heavy_tailed, shape_of, spoken, stock_sampler, write
from hypothesis import given, settings
from hypothesis import strategies as st
from lhotse import CutSet
from lhotse.cut import MixTrack

import preflight
from preflight import SamplerSettings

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
    assert peak <= verdict.worst.peak_bytes or verdict.safe and peak <= verdict.budget.usable_bytes
    served = {cut.id: cut.duration for batches in ranks for batch in batches for cut in batch}
    assert sum(served.values()) >= (1 - verdict.lost_share - 1e-9) * CORPUS.total_seconds
    assert len(served) <= len(CUTS) - verdict.never_sampled_cuts + chosen.world_size
    if not verdict.safe:
        assert (verdict.replay.failed_at is not None) == (peak > verdict.budget.usable_bytes)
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
    assert verdict.safe and verdict.never_sampled_cuts == len(CUTS) - len(ever) > 400


def test_an_unsafe_dev_set_makes_the_settings_unsafe():
    train = CORPUS.take(CORPUS.seconds < 10)
    chosen = SamplerSettings(max_duration=400)
    verdict = preflight.check(train, PROFILE, chosen, dev=CORPUS)
    assert preflight.check(train, PROFILE, chosen).safe and not verdict.safe and verdict.worst.fits
    assert preflight.check(train, PROFILE, verdict.nearest.settings, dev=CORPUS).safe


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
