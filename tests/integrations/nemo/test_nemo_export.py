"""The NeMo settings, run through the lhotse sampler that NeMo builds from them."""

from bisect import bisect_left

import pytest
import yaml
from builders import Cost, cut_dict, cut_set, heavy_tailed, sentence, shape_of, spoken, write
from lhotse.dataset.sampling.dynamic_bucketing import DynamicBucketingSampler, FixedBucketBatchSizeConstraint

import preflight
from preflight.corpus.tokenizers import as_tokenizer

CUTS = spoken(heavy_tailed(3000, longest=60))


def test_1d_buckets_hold_in_lhotses_own_sampler(tmp_path):
    cost = Cost(lattice=1500)
    plan = preflight.plan(preflight.scan(write(tmp_path / "cuts.jsonl", CUTS)), cost.profile(), max_cut_seconds=30)
    settings = plan.for_nemo()["model"]["train_ds"]
    bins = settings["bucket_duration_bins"]
    assert settings["max_duration"] == bins[-1] == plan.max_cut_seconds != plan.max_duration
    assert settings["num_buckets"] == len(bins) == len(settings["bucket_batch_size"])
    cuts = cut_set([cut for cut in CUTS if settings["min_duration"] <= cut["duration"] <= settings["max_duration"]])
    constraint = FixedBucketBatchSizeConstraint(bins, settings["bucket_batch_size"])
    batches = list(DynamicBucketingSampler(cuts, constraint=constraint, duration_bins=bins, shuffle=True))
    assert sum(map(len, batches)) == plan.kept_cuts
    assert 0.9 < max(cost(shape_of(batch)) for batch in batches) / plan.budget.usable_bytes <= 1


def test_2d_buckets_drop_nothing_under_nemos_strict_rule(tmp_path, bpe_model):
    cost = Cost(text=100_000)
    corpus = preflight.scan(write(tmp_path / "cuts.jsonl", CUTS), tokenizer=bpe_model)
    plan = preflight.plan(corpus, cost.profile(unit=as_tokenizer(bpe_model).unit))
    settings = plan.for_nemo()["model"]["train_ds"]
    bins, sizes = settings["bucket_duration_bins"], settings["bucket_batch_size"]
    durations = [seconds for seconds, _ in bins]
    assert bins == sorted(bins) and len(set(durations)) < len(bins) and plan.kept_cuts == len(corpus)
    for seconds, tokens in zip(corpus.seconds, corpus.tokens):
        # Only the buckets of the first duration that takes the cut are tried.
        edge = durations[bisect_left(durations, seconds)]
        assert any(tokens <= most for duration, most in bins if duration == edge)
    assert all(cost(preflight.Shape(size, *edge)) <= plan.budget.usable_bytes for size, edge in zip(sizes, bins))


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
    assert saved["model"]["validation_ds"]["max_duration"] == max(cut["duration"] for cut in CUTS[:200])
    assert saved["model"]["train_ds"]["batch_duration"] is None


def test_three_ranks_drop_the_last_step_which_lhotse_would_merge(tmp_path):
    corpus = preflight.scan(write(tmp_path / "cuts.jsonl", CUTS))
    exported = [preflight.plan(corpus, Cost().profile(), dev=corpus, world_size=ranks).for_nemo() for ranks in (2, 3)]
    assert [settings["model"]["train_ds"].get("drop_last") for settings in exported] == [None, True]
    dev = exported[1]["model"]["validation_ds"]
    worst = preflight.Shape(dev["batch_size"], dev["max_duration"], int(corpus.tokens.max()))
    assert "drop_last" not in dev and Cost()(worst) <= Cost().profile().device.total_bytes


def test_what_nemo_could_not_enforce_is_refused(tmp_path):
    corpus = preflight.scan(write(tmp_path / "cuts.jsonl", [*CUTS[:50], cut_dict("wordy", 5.0, sentence(5000))]))
    with pytest.raises(preflight.InputError, match="only in its own tokens"):
        preflight.plan(corpus, Cost().profile(limits=preflight.Limits(max_tokens=2000))).for_nemo()
    with pytest.raises(preflight.InputError, match="stand-in"):
        preflight.plan(corpus, Cost().profile(is_stand_in=True)).for_nemo()
