"""What a recipe does with its data is read from the recipe, and nothing is lost on the way to its model."""

import doctest
import inspect
import json
from dataclasses import replace
from types import SimpleNamespace

import lhotse
import pytest
from builders import cut_dict, heavy_tailed, indexed, sentence, spoken, write
from lhotse.dataset import CutConcatenate, CutPairsSampler, DynamicBucketingSampler
from places import ROOT

import preflight
from checks.faulty_corpora import outcomes
from preflight.integrations.icefall.recipe import load_recipe
from preflight.samplers.matching import require_workload


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def run(recipe):
    """The variables of a recipe's ``run``, where it would call preflight."""

    def make(cuts=None, *flags):
        loaded = load_recipe(str(recipe), ["--max-duration", "30", *map(str, flags)])
        params = loaded.params.__class__(loaded._flags, exp_dir=recipe / "exp")
        data = loaded.compute_loss.__globals__["ToyAsrDataModule"](SimpleNamespace(**params))
        given = {"model": loaded.model, "optimizer": loaded.optimizer, "sp": loaded.tokenizer.processor}
        given |= {"params": params, "compute_loss": loaded.compute_loss, "memory": "24MiB"}
        return data, given | {"train_dl": data.train_dataloaders(usual() if cuts is None else cuts)}

    def usual(name="usual", count=300, more=(), **changes):
        cuts = [*spoken(heavy_tailed(count, longest=12).clip(2)), *more]
        for cut in cuts:
            cut["supervisions"][0]["text"] = cut["supervisions"][0]["text"][:20]
            cut.get("features", {}).update(changes)
        return indexed(write(recipe / f"{name}.jsonl", cuts))

    make.cuts = usual
    return make


def served(loader):
    return sorted(cut.id for batch in loader for cut in batch["supervisions"]["cut"])


def test_the_samplers_are_read_from_the_data_module(recipe, cli):
    edit(
        recipe / "data_module.py",
        "self.args.num_buckets, **options",
        "self.args.num_buckets, drop_last=True, **options",
    )
    loaders = load_recipe(str(recipe), ["--num-buckets", "40"]).workload().loaders
    assert loaders.from_script and loaders.saves_sampler and not loaders.trims_batches
    assert (loaders.dev_buckets, loaders.dev_max_duration) == (None, None)
    assert {"max_duration": 200, "num_buckets": 40, "drop_last": True}.items() <= loaders.defaults.items()
    options = ["--cpu", "--memory", "24MiB", "--model", f"icefall:{recipe}", "--json", "--", "--num-buckets", 30]
    verdict = json.loads(cli("check", recipe.parent / "data/fbank/dev.jsonl.gz", *options).stdout)
    assert verdict["settings"]["drop_last"] and not verdict["safe"]
    weighted = load_recipe(str(recipe), ["--num-samples", "99"]).workload().loaders
    assert (weighted.sampler, weighted.defaults["num_samples"]) == ("weighted", 99)


def test_validation_with_settings_of_its_own(recipe):
    edit(
        recipe / "data_module.py",
        "max_duration=self.args.max_duration, num_buckets=self.args.num_buckets",
        "max_duration=50",
    )
    loaders = load_recipe(str(recipe), []).workload().loaders
    assert (loaders.dev_buckets, loaders.dev_max_duration) == (10, 50)


def test_a_profile_is_refused_under_flags_that_change_memory(recipe, cli, tmp_path):
    command = ["scan", recipe.parent / "data/fbank/dev.jsonl.gz", "--model", f"icefall:{recipe}"]
    assert cli(*command, "--cpu", "--memory", "24MiB", "--save-profile", tmp_path / "p.json").exit_code == 0
    command += ["--profile", tmp_path / "p.json", "--"]
    assert cli(*command, "--max-duration", 77).exit_code == 0
    assert cli(*command, "--use-fp16", 1).exit_code != 0


def test_a_released_profile_still_matches_its_recipe(recipe):
    profile = preflight.Plan.from_file(ROOT / "tests/saved/plan-v1-icefall.json").profile
    workload = load_recipe(str(recipe), ["--world-size", "2"]).workload()
    require_workload(profile, replace(workload, name=profile.model.name))
    with pytest.raises(preflight.ProfileMismatch):
        require_workload(profile, replace(workload, name=profile.model.name, settings={"use_fp16": 1}))


def test_another_script_than_train_py(recipe, cli):
    script = (recipe / "train.py").rename(recipe / "finetune.py")
    edit(script, "    state = None\n", "    state = load_model_params('absent.pt')\n")
    edit(script, "def get_parser", "def load_model_params(path):\n    return torch.load(path)\n\n\ndef get_parser")
    command = ["scan", recipe.parent / "data/fbank/dev.jsonl.gz", "--cpu", "--memory", "24MiB", "--model"]
    assert "finetune.py" in cli(*command, f"icefall:{recipe}").words
    result = cli(*command, f"icefall:{script}")
    assert result.exit_code == 0 and "transducer/finetune.py" in result.words and "train.py" not in result.words


def test_other_features_are_refused_or_planned_for(recipe, run):
    with pytest.raises(preflight.InputError, match="has 40 features"):
        preflight.icefall.sampler(**run(run.cuts("narrow", num_features=40))[1])
    with pytest.raises(preflight.UnsafeSettings, match="bare"):
        preflight.icefall.check(**run(run.cuts("bare", more=[cut_dict("bare", 3.0, "a", features=False)]))[1])
    with pytest.raises(preflight.InputError, match="no features"):
        preflight.icefall.check(**run(run.cuts("none", 0, [cut_dict(str(n), 3.0, "a", False) for n in range(9)]))[1])
    dense = run.cuts("dense", frame_shift=0.005, duration=5000.0)
    with pytest.raises(preflight.InputError, match="every 5 ms"):
        preflight.run(dense, load_recipe(str(recipe), []).workload(), "cpu", "24MiB")
    usual, live = (preflight.icefall.sampler(**run(cuts)[1]).plan for cuts in (None, dense))
    assert live.forecast.audio_per_step_seconds < 0.6 * usual.forecast.audio_per_step_seconds
    assert load_recipe(str(recipe), [], frame_shift=0.005).workload().limits == live.profile.limits


def test_what_the_model_needs_of_supervisions_is_found(recipe):
    loaded = load_recipe(str(recipe), [])
    assert loaded.workload().limits.supervisions == "one_whole"
    with pytest.raises(preflight.InputError, match="--concatenate-cuts 0"):
        loaded.workload([CutConcatenate()])


def test_paired_cuts_are_refused(run):
    cuts, given = run.cuts(), run()[1]
    for paired in (DynamicBucketingSampler(cuts, cuts, max_duration=30), CutPairsSampler(cuts, cuts, max_cuts=2)):
        for call in (preflight.icefall.check, preflight.icefall.sampler):
            with pytest.raises(preflight.InputError, match="paired"):
                call(**given | {"train_dl": paired})


@pytest.mark.skipif(lhotse.__version__ < "2", reason="lhotse 1 saves any sampler")
def test_the_check_stops_a_run_that_would_die_at_its_first_checkpoint(recipe, run):
    run.cuts()
    given = run(lhotse.CutSet.from_file(recipe / "usual.jsonl", indexed=False))[1]
    with pytest.raises(RuntimeError, match="requires indexed"):
        given["train_dl"].sampler.state_dict()
    with pytest.raises(preflight.UnsafeSettings, match="checkpoint"):
        preflight.icefall.check(**given)
    assert preflight.icefall.sampler(**given).state_dict()["epoch"] == 0


def test_the_check_stops_ranks_whose_seeds_differ(run, monkeypatch):
    stock = DynamicBucketingSampler(run.cuts(), max_duration=30, world_size=2, rank=0, seed=5)
    monkeypatch.setattr("preflight.probing.ranks.gather", lambda value: [value, 6] if value == 5 else [value])
    with pytest.raises(preflight.UnsafeSettings, match="differs between the ranks"):
        preflight.icefall.check(**run()[1] | {"train_dl": stock})


def test_the_sampler_stops_past_two_percent_of_the_hours(run):
    given = run(run.cuts("long", more=[cut_dict("lecture", 400.0, sentence(20))]))[1]
    with pytest.raises(preflight.UnsafeSettings, match=r"'lecture'(?s:.*)preflight fix.*max_loss=0\.\d+") as stopped:
        preflight.icefall.sampler(**given)
    accepted = float(str(stopped.value).rpartition("=")[2].rstrip("."))
    assert preflight.icefall.sampler(**given, max_loss=accepted).plan.kept_cuts == 300


def test_a_recipe_that_trims_its_batches_loses_no_cut(recipe, run):
    trim = """def filter_uneven_sized_batch(batch, frames):
    kept = max(frames // batch["inputs"].size(1), 1)
    return {"inputs": batch["inputs"][:kept], "supervisions": {k: v[:kept] for k, v in batch["supervisions"].items()}}


def compute_loss(params, model, sp, batch, is_training):
    frames = int(params.max_duration * 100 * (1 + params.allowed_excess_duration_ratio))
    batch = filter_uneven_sized_batch(batch, frames)
"""
    untrimmed = preflight.icefall.sampler(**run()[1]).plan.forecast.audio_per_step_seconds
    edit(recipe / "train.py", "def compute_loss(params, model, sp, batch, is_training):\n", trim)
    edit(recipe / "train.py", "feature_dim=80,", "feature_dim=80, allowed_excess_duration_ratio=0.1,")
    given, trained = run()[1], []
    sampler = preflight.icefall.sampler(**given)
    assert sampler.plan.forecast.audio_per_step_seconds == pytest.approx(untrimmed, rel=0.1) and untrimmed > 40
    given["model"].register_forward_pre_hook(lambda _, inputs: trained.append(len(inputs[0])))
    for batch in preflight.icefall.with_sampler(given["train_dl"], sampler):
        given["compute_loss"](given["params"], given["model"], given["sp"], batch, True)
    assert sum(trained) == 300
    outside = preflight.run(run.cuts(), load_recipe(str(recipe), []).workload(), "cpu", "24MiB")
    with pytest.raises(preflight.InputError, match="drops cuts"):
        outside.sampler(run.cuts())


def test_the_sampler_keeps_a_recipes_weights(recipe, run):
    (recipe.parent / "data/fbank/weights.txt").write_text("0 1 " * 150)
    given = run(None, "--num-samples", 100)[1]
    names = served(preflight.icefall.with_sampler(given["train_dl"], preflight.icefall.sampler(**given)))
    assert len(set(names)) == 100 and all(int(name[4:]) % 2 for name in names)


def test_every_validation_loader_is_judged_or_planned(run):
    data, given = run()
    long = run.cuts("far", 300, more=[cut_dict("talk", 35.0, sentence(20))])
    valid_dls = [data.valid_dataloaders(cuts) for cuts in (run.cuts("near", 20), long)]
    assert preflight.icefall.check(**given, valid_dl=valid_dls).validation.safe
    valid_dls[1].sampler.max_duration = 5000
    with pytest.raises(preflight.UnsafeSettings, match="In validation"):
        preflight.icefall.check(**given, valid_dl=valid_dls)
    plan = preflight.icefall.sampler(**given, valid_dl=dict(enumerate(valid_dls))).plan
    assert [len(served(loader)) for loader in valid_dls] == [20, 301] and plan.validation.confirmed
    assert max(map(len, valid_dls[1].sampler)) <= max(bucket.batch_size for bucket in plan.validation.buckets)


def test_what_check_calls_safe_gets_through_an_epoch(recipe, tmp_path):
    """``checks.icefall_recipes`` does the same with a real Zipformer."""
    counts = outcomes(load_recipe(str(recipe), []), tmp_path, range(40), "24MiB")
    assert counts["safe"] >= 5 and counts["unsafe, and crashed"] >= 10


@pytest.mark.parametrize("name", preflight.icefall.__all__)
def test_the_example_runs(run, name, monkeypatch):
    monkeypatch.setattr("preflight.probing.cpu_meter.DEFAULT_BYTES", 24 << 20)
    text, names = inspect.getdoc(getattr(preflight.icefall, name)), run()[1] | {"preflight": preflight}
    example = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    assert example.examples and not doctest.DocTestRunner().run(example).failed
