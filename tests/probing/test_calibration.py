import contextlib
import copy
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from builders import Cost, MiB, cut_dict, cut_set, heavy_tailed, shape_of, spoken
from msgspec.structs import astuple

import preflight
from preflight.probing.conformer import ConformerTrainer
from preflight.probing.cpu_meter import CpuMeter

COST = Cost()
CUTS = cut_set(spoken(heavy_tailed(3000)))
CORPUS = preflight.scan(CUTS)
SMALL = preflight.scan(cut_set(spoken(np.linspace(0.5, 6, 60))))


def run(workload, memory=256 * MiB, corpus=CORPUS, **options):
    return preflight.run(corpus, workload, "cpu", memory, progress=False, **options)


def fill(plan, cost=COST):
    return max(map(cost, plan.corners)) / plan.budget.usable_bytes


class Linear:
    """A real model and optimizer whose weights dominate a small step."""

    def __init__(self):
        self.model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.BatchNorm1d(512), torch.nn.Dropout())
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.9)
        self.calls = 0

    def backward(self, shape):
        self.calls += 1
        random.random(), np.random.rand()
        self.model.train()
        self.model(torch.randn(int(shape.cuts * shape.seconds * 20) + 2, 512)).square().mean().backward()

    def step(self, shape):
        self.backward(shape)
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()

    def state(self):
        gradients = [parameter.grad for parameter in self.model.parameters()]
        tensors = self.model.state_dict(), self.optimizer.state_dict()["state"], gradients, torch.get_rng_state()
        plain = self.model.training, self.optimizer.param_groups[0]["lr"], random.getstate(), np.random.get_state()[2]
        return copy.deepcopy(tensors), plain


def test_the_cpu_meter_counts_live_tensors():
    meter = CpuMeter(100 * MiB)
    with meter.measuring():
        kept = torch.ones(MiB)
        (kept[:10] + 1, kept * 2 + 1)
    assert meter.peak_bytes == pytest.approx(12 * MiB, rel=0.002) and meter.live_bytes() == 4 * MiB
    with pytest.raises(torch.cuda.OutOfMemoryError), meter.measuring():
        torch.empty(25 * MiB)


@pytest.mark.parametrize(
    "cost", [COST, Cost(optimizer=200 * MiB), Cost(attention=60_000), Cost(lattice=20_000), Cost(resident=230 * MiB)]
)
def test_a_plan_is_safe_full_and_cheap(cost):
    plan = run(cost.workload())
    assert plan.confirmed and 0.93 < fill(plan, cost) <= 1
    assert plan.profile.steps <= 100 and plan.profile.ooms <= 2
    dropped = {name for finding in plan.dropped if finding.kind == "cannot_fit" for name in finding.ids}
    assert all(cost(shape_of([CUTS[name]])) > cost.resident + 0.85 * (256 * MiB - cost.resident) for name in dropped)


NOISES = {
    "layers": lambda generator: 1 + 0.02 * generator.binomial(16, 0.1),
    "uniform": lambda generator: generator.uniform(0.9, 1.1),
    "spikes": lambda generator: 1.2 if generator.random() < 0.1 else 1.0,
    "normal": lambda generator: generator.normal(1, 0.025),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("noise", NOISES)
def test_random_peaks_never_pass_the_budget(noise, seed):
    generator = np.random.default_rng(seed)
    plan = run(COST.workload(lambda shape: NOISES[noise](generator)))
    assert plan.confirmed and plan.profile.steps <= 100 and plan.profile.ooms <= 2
    highest = max(NOISES[noise](generator) for _ in range(5000))
    worst = COST.resident + highest * (max(map(COST, plan.corners)) - COST.resident)
    assert 0.8 < worst / plan.budget.usable_bytes <= 1


def test_confirmation_shrinks_a_plan_that_fails():
    surprise = False
    workload = COST.workload(lambda shape: 1.3 if surprise and shape.seconds > 8 else 1.0)
    plan = preflight.plan(CORPUS, preflight.calibrate(workload, CORPUS, "cpu", 256 * MiB))
    surprise = True
    shrunk = preflight.confirm(plan, workload)
    assert shrunk.confirmed and not plan.confirmed
    assert max(1.3 * (COST(shape) - COST.resident) for shape in shrunk.corners if shape.seconds > 8) <= 248 * MiB


def test_a_plan_from_a_file_shrinks_with_its_corpus(tmp_path):
    factor = 1.0
    workload = COST.workload(lambda shape: factor)
    run(workload).to_file(tmp_path / "plan.json")
    plan = preflight.Plan.from_file(tmp_path / "plan.json")
    assert preflight.confirm(plan, workload).buckets == plan.buckets
    factor = 1.2
    with pytest.raises(preflight.InputError, match="corpus="):
        preflight.confirm(plan, workload)
    assert fill(preflight.confirm(plan, workload, corpus=CORPUS)) < 1 / 1.18


def test_a_swallowed_oom_counts():
    inner = COST.workload().train_step

    def step(shape):
        inner(shape)
        if COST(shape) > 180 * MiB:
            with contextlib.suppress(Exception):
                torch.empty(300 * MiB, dtype=torch.uint8)

    plan = run(preflight.Workload(step))
    assert plan.confirmed and plan.profile.ooms > 0 and 120 * MiB < max(map(COST, plan.corners)) <= 180 * MiB


@pytest.mark.parametrize("size", [lambda s: s.cuts * s.seconds / 300, lambda s: s.cuts / 64])
def test_a_ceiling_that_is_not_memory(size):
    def scale(shape):
        if size(shape) > 1:
            raise RuntimeError("input tensor must fit into 32-bit index math")
        return 1

    plan = run(COST.workload(scale))
    assert plan.confirmed and 0.85 < max(map(size, plan.corners)) <= 1
    assert plan.profile.ooms == 0 and "32-bit" in plan.profile.notes[0].facts["cause"]


def test_the_shortest_input_is_found():
    convolution = torch.nn.Conv1d(1, 1, 100)
    plan = run(preflight.Workload(lambda s: convolution(torch.ones(s.cuts, 1, int(s.seconds * 100)))), 8 * MiB)
    assert plan.min_cut_seconds == CORPUS.seconds[CORPUS.seconds >= 1].min()
    assert plan.dropped[0].kind == "too_short_for_model" and "Kernel size" in plan.profile.notes[-1].facts["cause"]


def test_transforms_that_lengthen_cuts():
    from lhotse.dataset import ExtraPadding, PerturbSpeed

    plan = run(COST.workload(transforms=[PerturbSpeed([0.9, 1.1], p=1), ExtraPadding(extra_seconds=0.5)]))
    assert 0.93 < fill(plan, lambda s: COST(preflight.Shape(s.cuts, s.seconds / 0.9 + 0.5, s.tokens))) <= 1


def test_validation_gets_a_plan_of_its_own():
    evaluation = Cost(resident=0, audio=50_000, attention=9_000)
    dev = preflight.scan(cut_set([*spoken(heavy_tailed(300, 5, 60)), cut_dict("lecture", 400.0, "ab " * 1500)]))
    plan = run(replace(COST.workload(), eval_step=evaluation.workload().train_step), dev=dev)
    assert plan.validation.confirmed and plan.validation.dropped[0].ids == ("lecture",)
    assert 0.8 < fill(plan.validation, lambda shape: COST.resident + evaluation(shape)) <= 1
    assert plan.profile.steps <= 100


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("trained", [True, False])
@pytest.mark.parametrize("interrupted", [True, False])
def test_state_is_as_before(listed, trained, interrupted):
    linear = Linear()
    if trained:
        linear.step(preflight.Shape(2, 1.0))
        linear.backward(preflight.Shape(2, 1.0))
    linear.model.train(not listed)

    def step(shape):
        linear.step(shape)
        if interrupted and linear.calls == 9:
            raise KeyboardInterrupt

    tensors, plain = linear.state()
    workload = preflight.Workload(step, state=[linear.model, linear.optimizer, linear.scheduler] if listed else [])
    with pytest.raises(KeyboardInterrupt) if interrupted else contextlib.nullcontext():
        run(workload, 12 * MiB, SMALL)
    torch.testing.assert_close(linear.state()[0], tensors, rtol=0, atol=0)
    assert linear.state()[1] == plain and linear.calls >= 9
    assert not listed or linear.scheduler.last_epoch == trained


def test_optimizer_state_and_accumulated_gradients_are_counted():
    linear = Linear()
    profile = preflight.calibrate(preflight.Workload(linear.step), SMALL, "cpu", 12 * MiB)
    assert profile.model.optimizer_bytes == pytest.approx(2 * profile.model.gradient_bytes, rel=0.01)
    assert profile.train.resident_bytes == pytest.approx(3 * profile.model.gradient_bytes, rel=0.02)

    def accumulating(shape):
        linear.backward(shape)
        if linear.calls % 3 == 0:
            linear.optimizer.step()
            linear.optimizer.zero_grad()

    held = preflight.calibrate(preflight.Workload(accumulating), SMALL, "cpu", 12 * MiB).train
    more = held.mean_bytes(6, 6.0, 80) - profile.train.mean_bytes(6, 6.0, 80)
    assert more == pytest.approx(profile.model.gradient_bytes, rel=0.15)


def test_warm_up_outlasts_a_scaler_that_skips_the_first_steps():
    linear = Linear()

    def step(shape):
        linear.step(shape) if linear.calls >= 12 else (linear.backward(shape), linear.optimizer.zero_grad())

    profile = preflight.calibrate(
        preflight.Workload(step, state=[linear.model, linear.optimizer]), SMALL, "cpu", 12 * MiB
    )
    assert profile.model.optimizer_bytes > 2 * MiB


def test_layerdrop_is_off_while_probing():
    linear, seen = Linear(), set()
    linear.model.layerdrop = 0.1
    workload = preflight.Workload(lambda s: (linear.step(s), seen.add(linear.model.layerdrop)), state=[linear.model])
    preflight.calibrate(workload, SMALL, "cpu", 12 * MiB)
    assert seen == {0.0} and linear.model.layerdrop == 0.1


def test_another_failure_keeps_its_name_and_traceback():
    def broken_kernel(shape):
        if shape.cuts > 20:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError) as caught:
        run(COST.workload(lambda shape: broken_kernel(shape) or 1))
    assert caught.traceback[-1].name == "broken_kernel"


def test_nothing_fits():
    with pytest.raises(preflight.NothingFits, match="weights 1.0 MiB, gradients 1.0 MiB.*optimizer with less state"):
        run(preflight.Workload(Linear().step), 3 * MiB, SMALL)


def test_a_step_that_measures_nothing_is_refused():
    with pytest.raises(preflight.InputError, match="made no tensor"):
        run(preflight.Workload(lambda shape: None))


def test_a_profile_of_something_else_is_refused():
    from msgspec.structs import replace as changed

    linear = Linear()
    plan = run(preflight.Workload(linear.step, settings={"precision": "fp32"}), 12 * MiB, SMALL)
    with pytest.raises(preflight.ProfileMismatch, match="have changed"):
        preflight.confirm(plan, preflight.Workload(linear.step, settings={"precision": "bf16"}))
    for change, message in (({"torch_version": "1.13.0"}, "torch 1.13.0"), ({"kind": "cuda"}, "measured on CUDA")):
        stale = changed(plan, profile=changed(plan.profile, device=changed(plan.profile.device, **change)))
        with pytest.raises(preflight.ProfileMismatch, match=message):
            preflight.confirm(stale, preflight.Workload(linear.step), device="cpu")


def test_a_plan_says_when_it_reaches_past_the_probes():
    profile = run(COST.workload()).profile
    assert not preflight.plan(CORPUS, profile).extrapolates
    larger = preflight.plan(CORPUS, profile, "1GiB")
    assert larger.extrapolates and 0.9 < fill(larger) <= 1


def test_real_training_stays_within_the_plan_and_its_time_is_estimated():
    from benchmarks import real_training

    cuts = cut_set(spoken(heavy_tailed(250, longest=25)))
    trainee = real_training.trainee("conformer-tiny", "cpu")
    plan = run(trainee.workload, 32 * MiB, cuts)
    epoch = real_training.train(trainee, plan.sampler(cuts), "cpu", 32 * MiB, 1000)
    assert epoch.ooms == 0 and epoch.steps == plan.forecast.steps_per_epoch
    assert 0.9 * plan.forecast.peak_bytes < epoch.peak_bytes <= plan.forecast.peak_bytes
    assert plan.forecast.epoch_seconds > 0


@pytest.mark.parametrize("pieces", [False, True])
def test_the_built_in_models_frame_rule_gives_finite_losses(bpe_model, pieces):
    trainer = ConformerTrainer("conformer-tiny", tokenizer=bpe_model if pieces else None)
    rule = trainer.workload().limits.frames
    for frames in range(11, 19):
        features, lengths, targets, tokens = trainer.made_up_batch(
            preflight.Shape(1, frames / 100, int(rule.frames(frames / 100)))
        )
        targets[0] = torch.arange(targets.shape[1]) + 1
        assert trainer.evaluate_on(features, lengths, targets, tokens) > 0  # an infeasible loss is set to 0


def test_measurements_are_under_their_bound():
    curve = run(COST.workload()).profile.train
    assert all(m.peak_bytes <= curve.upper_bytes(*astuple(m.shape)) for m in curve.measurements)
