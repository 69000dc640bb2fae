"""Every public function has an example in its docstring, and the examples run."""

import doctest
import inspect
import shutil

import pytest
import torch
from lhotse import CutSet
from places import ROOT

import preflight
from preflight import plots

PUBLIC = {name: getattr(preflight, name) for name in preflight.__all__}
PUBLIC |= {f"plots.{name}": getattr(plots, name) for name in plots.__all__}


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    """What the examples take for granted."""
    folder = tmp_path_factory.mktemp("examples")
    path = shutil.copy(ROOT / "examples/cuts.jsonl.gz", folder)
    workload, corpus = preflight.load_workload("conformer-tiny"), preflight.scan(path)
    plan, model = preflight.run(corpus, workload, "cpu", "24MiB", max_cut_seconds=20), torch.nn.Linear(80, 30)
    values = {"workload": workload, "corpus": corpus, "plan": plan, "profile": plan.profile, "model": model}
    values |= {"cuts": CutSet.from_file(path), "optimizer": torch.optim.AdamW(model.parameters())}
    return folder, values | {"preflight": preflight, "plots": plots, "torch": torch}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_runs(names, monkeypatch, name):
    folder, values = names
    monkeypatch.chdir(folder)
    monkeypatch.setenv("MPLBACKEND", "agg")
    test = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]) or "", dict(values), name, None, 0)
    assert test.examples or inspect.isclass(PUBLIC[name])
    assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test).failed
