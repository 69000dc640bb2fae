"""The NeMo settings, run through the lhotse sampler that NeMo builds from them."""

import sys
from dataclasses import replace

import pytest
import yaml
from builders import Cost, cut_dict, cut_set, heavy_tailed, sentence, shape_of, spoken, write
from lhotse.dataset.sampling.dynamic_bucketing import DynamicBucketingSampler, FixedBucketBatchSizeConstraint
from msgspec import structs

import preflight
from preflight.corpus.tokenizers import as_tokenizer
from preflight.memory.profile import Setup

CUTS = spoken(heavy_tailed(3000, longest=60))


def test_1d_buckets_hold_in_lhotses_own_sampler(tmp_path):
    cost = Cost(lattice=1500)
    plan = preflight.plan(preflight.scan(write(tmp_path / "cuts.jsonl", CUTS)), cost.profile(), max_cut_seconds=30)
    settings = plan.for_nemo()["model"]["train_ds"]
    bins = settings["bucket_duration_bins"]
    assert settings["max_duration"] == bins[-1] == pytest.approx(plan.max_cut_seconds + 0.01)
    assert settings["num_buckets"] == len(bins) == len(settings["bucket_batch_size"])
    cuts = cut_set([cut for cut in CUTS if settings["min_duration"] <= cut["duration"] <= settings["max_duration"]])
    constraint = FixedBucketBatchSizeConstraint(bins, settings["bucket_batch_size"])
    batches = list(DynamicBucketingSampler(cuts, constraint=constraint, duration_bins=bins, shuffle=True))
    assert sum(map(len, batches)) == plan.kept_cuts
    assert 0.9 < max(cost(shape_of(batch)) for batch in batches) / plan.budget.usable_bytes <= 1


@pytest.mark.parametrize("two_d", [True, False])
def test_faster_and_slower_copies_all_have_a_bin_that_fits(tmp_path, bpe_model, two_d):
    """NeMo changes the speed first, and then takes the first bin that a cut is within."""
    cost, tokenizer = Cost(text=100_000), as_tokenizer(bpe_model if two_d else None)
    corpus = preflight.scan(write(tmp_path / "cuts.jsonl", CUTS), tokenizer=tokenizer)
    slower = replace(cost, audio=cost.audio / 0.9, attention=cost.attention / 0.81, lattice=cost.lattice / 0.9)
    limits = preflight.Limits().with_speed_factors([0.9, 1.1])
    plan = preflight.plan(corpus, slower.profile(unit=tokenizer.unit, limits=limits))
    settings = plan.for_nemo()["model"]["train_ds"]
    bins = [edge if two_d else [edge, 10**6] for edge in settings["bucket_duration_bins"]]
    assert bins == sorted(bins) and plan.kept_cuts == len(corpus) and not settings.get("bucketing_2d_strict_mode")
    for speed in (0.9, 1.0, 1.1):
        for seconds, tokens in zip((corpus.seconds + 0.004) / speed, corpus.tokens.tolist()):
            number = next(n for n, edge in enumerate(bins) if seconds <= edge[0] and tokens <= edge[1])
            shape = preflight.Shape(settings["bucket_batch_size"][number], bins[number][0], tokens)
            assert settings["min_duration"] <= seconds <= settings["max_duration"]
            assert cost(shape) <= plan.budget.usable_bytes


def test_the_command_writes_yaml_for_training_and_validation(tmp_path, cli):
    Cost().profile().to_file(tmp_path / "profile.json")
    train, dev = write(tmp_path / "train.jsonl", CUTS), write(tmp_path / "dev.jsonl", CUTS[:200])
    result = cli(
        "scan", train, "--dev", dev, "--profile", tmp_path / "profile.json", "--save-nemo", tmp_path / "n.yaml"
    )
    text = (tmp_path / "n.yaml").read_text()
    saved = yaml.safe_load(text)
    assert result.exit_code == 0 and "max_duration filter single utterances" in text
    assert saved["trainer"] == {"use_distributed_sampler": False}
    assert saved["model"]["validation_ds"]["max_duration"] == round(max(c["duration"] for c in CUTS[:200]) + 0.01, 2)
    assert saved["model"]["train_ds"]["batch_duration"] is None


def test_on_several_ranks_no_batches_are_merged_or_dropped(tmp_path):
    corpus = preflight.scan(write(tmp_path / "cuts.jsonl", CUTS))
    one, three = (
        preflight.plan(corpus, Cost().profile(), dev=corpus, world_size=n).for_nemo()["model"] for n in (1, 3)
    )
    assert "force_iterable_dataset" not in one["train_ds"] and three["train_ds"]["force_iterable_dataset"]
    dev = three["validation_ds"]
    worst = preflight.Shape(dev["batch_size"], dev["max_duration"], int(corpus.tokens.max()))
    assert not (three["train_ds"]["drop_last"] or dev["drop_last"] or dev["bucket_batch_size"])
    assert Cost()(worst) <= Cost().profile().device.total_bytes


def test_a_nemo_models_report_gives_the_export_and_the_callback(tmp_path, cli):
    structs.replace(Cost().profile(), setup=Setup("nemo", {})).to_file(tmp_path / "profile.json")
    words = cli("scan", write(tmp_path / "train.jsonl", CUTS), "--profile", tmp_path / "profile.json").words
    assert "--save-nemo buckets.yaml" in words and "preflight.lightning.Preflight()" in words
    assert "max-duration" not in words and "plan.sampler" not in words


def test_a_missing_configuration_or_nemo_is_named(tmp_path, monkeypatch):
    with pytest.raises(preflight.InputError, match="no such file. After nemo:"):
        preflight.load_workload(f"nemo:{tmp_path / 'conf.yaml'}")
    (tmp_path / "conf.yaml").write_text("model: {}")
    monkeypatch.setitem(sys.modules, "nemo", None)
    with pytest.raises(preflight.InputError, match="needs NeMo"):
        preflight.load_workload(f"nemo:{tmp_path / 'conf.yaml'}")


def test_what_nemo_could_not_enforce_is_refused(tmp_path):
    corpus = preflight.scan(write(tmp_path / "cuts.jsonl", [*CUTS[:50], cut_dict("wordy", 5.0, sentence(5000))]))
    with pytest.raises(preflight.InputError, match="only in its own tokens"):
        preflight.plan(corpus, Cost().profile(limits=preflight.Limits(max_tokens=2000))).for_nemo()
    with pytest.raises(preflight.InputError, match="stand-in"):
        preflight.plan(corpus, Cost().profile(is_stand_in=True)).for_nemo()
