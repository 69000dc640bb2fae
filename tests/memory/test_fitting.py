import gzip
import json

import numpy as np
import pytest
from builders import Cost, MiB
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import astuple

from preflight import Shape
from preflight.memory.curve import Measurement
from preflight.memory.fitting import ProvenBound, fit_curve

COST = Cost()
SHAPES = [Shape(cuts, seconds, tokens) for cuts in (1, 10, 60) for seconds in (1.0, 6.0, 20.0) for tokens in (10, 200)]
MEASURED = [Measurement(shape, COST(shape), 0.1 + 0.001 * shape.cuts * shape.seconds) for shape in SHAPES]
CURVE = fit_curve(MEASURED, COST.resident)
shapes = st.builds(Shape, st.integers(1, 5000), st.floats(0.05, 300), st.integers(0, 3000))


def test_traces_with_each_shape_left_out(shared):
    rows = [json.loads(line) for line in gzip.decompress((shared / "traces/cpu.jsonl.gz").read_bytes()).splitlines()]
    covered = []
    for workload, allowed in {
        "whisper": 0.01,
        "hubert": 0.01,
        "whisper_ckpt": 0.04,
        "zipformer": 0.04,
        "xlsr": 0.04,
    }.items():
        own = [row for row in rows if row["workload"] == workload]
        runs = [
            Measurement(Shape(r["cuts"], r["seconds"], r["tokens"]), max(r["forward"], r["backward"], r["optimizer"]))
            for r in own
        ]
        errors = []
        for shape in {run.shape for run in runs}:
            curve = fit_curve([run for run in runs if run.shape != shape], max(row["resident"] for row in own))
            peaks = np.array([run.peak_bytes for run in runs if run.shape == shape])
            errors.append(abs(curve.mean_bytes(*astuple(shape)) / peaks.mean() - 1))
            covered += list(peaks <= curve.upper_bytes(*astuple(shape)))
        assert np.mean(errors) <= allowed, workload
    assert np.mean(covered) >= 0.99


def test_the_fit_finds_the_optimizer_plateau_and_the_slope():
    for shape in (Shape(2, 2.0, 20), Shape(33, 13.0, 150)):
        assert CURVE.mean_bytes(*astuple(shape)) == pytest.approx(COST(shape), rel=0.005)
    assert CURVE.step_seconds(33, 13.0, 150) == pytest.approx(0.1 + 0.429, rel=0.1)


@given(shapes)
def test_the_bound_holds_outside_the_probed_range_too(shape):
    assert CURVE.upper_bytes(*astuple(shape)) >= COST(shape)


@given(shapes, shapes)
def test_the_bound_never_falls_as_a_shape_grows(first, second):
    larger = np.maximum(astuple(first), astuple(second))
    assert CURVE.upper_bytes(*larger) >= CURVE.upper_bytes(*astuple(first)) * (1 - 1e-12)


@given(shapes, st.integers(1, 4000))
def test_capacity_is_the_largest_batch_within_the_bound(shape, mebibytes):
    cuts = int(CURVE.capacity(shape.seconds, shape.tokens, mebibytes * MiB))
    assert CURVE.upper_bytes(cuts + 1, shape.seconds, shape.tokens) > mebibytes * MiB
    assert cuts == 0 or CURVE.upper_bytes(cuts, shape.seconds, shape.tokens) <= mebibytes * MiB


@given(shapes, st.integers(1, len(MEASURED)))
def test_evidence_never_promises_too_much(shape, count):
    evidence = ProvenBound(MEASURED[:count], COST.resident)
    assert evidence.most_bytes(shape) >= COST(shape) * (1 - 1e-5)
    cuts = evidence.most_cuts(shape.seconds, shape.tokens, 500 * MiB)
    assert cuts == 0 or COST(Shape(cuts, shape.seconds, shape.tokens)) <= 500 * MiB * (1 + 1e-5)
