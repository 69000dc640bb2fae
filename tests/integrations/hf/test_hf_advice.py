"""What the command prints for a Trainer is run as printed, and what ``check`` says is tried on a real Trainer."""

import io
import json
import random

import hf_models as hf
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from places import ROOT

import preflight
import preflight.hf
from preflight.cli import main
from preflight.integrations import advice_for
from preflight.samplers.matching import require_workload

datasets = pytest.importorskip("datasets")
soundfile = pytest.importorskip("soundfile")
PAIRS = hf.clips(60, 0.4, 3)
UNUSABLE = [(0.1, "a"), (0.3, "a" * 12), (40.0, "the quick fox " * 30)]


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """A model's folder, and the options that answer from its profile."""
    folder = tmp_path_factory.mktemp("wav2vec2")
    model, manifest = hf.save_ctc(folder / "model", layerdrop=0.0), hf.write_manifest(folder / "cuts.jsonl", PAIRS)
    how = ["--cpu", "--memory", "32MiB", "--model", f"hf:{model}", "--save-profile", str(folder / "profile.json")]
    result = CliRunner().invoke(main, ["scan", manifest, "--dev", manifest, *how])
    assert result.exit_code == 0, result.output
    return model, ["--profile", folder / "profile.json"]


def wave(seconds, rate):
    soundfile.write(file := io.BytesIO(), np.zeros(round(seconds * rate)), rate, format="WAV")
    return {"bytes": file.getvalue(), "path": None}


LAYOUTS = {
    "prepared": lambda seconds, text, encode: {
        "input_values": [0.0] * round(seconds * hf.RATE),
        "labels": encode(text),
    },
    "duration": lambda seconds, text, encode: {"duration": seconds, "sentence": text},
    "milliseconds": lambda seconds, text, encode: {"duration_ms": round(seconds * 1000), "labels": encode(text)},
    "audio": lambda seconds, text, encode: {"audio": wave(seconds, hf.RATE), "transcription": text},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_filter_runs_on_the_datasets_own_columns_and_keeps_what_the_plan_counts(measured, tmp_path, cli, layout):
    model, profile = measured
    tokenizer, pairs = hf.processor_of(model)[1], [*PAIRS[:20], *UNUSABLE]
    random.Random(0).shuffle(pairs)
    rows = [LAYOUTS[layout](*pair, lambda text: tokenizer(text).input_ids) | {"id": str(pair)} for pair in pairs]
    rows.append(rows[0] | {list(rows[0])[1]: None, "id": "no text"})
    table = datasets.Dataset.from_list(rows)
    table.save_to_disk(tmp_path / "data")
    report = json.loads(cli("scan", tmp_path / "data", "--dev", tmp_path / "data", *profile, "--json").stdout)
    (step,) = (step for step in report["recommendation"]["steps"] if step["name"] == "filter")
    names = {"train_dataset": table, "eval_dataset": table, "tokenizer": tokenizer}
    exec(step["code"], names)
    assert set(table["id"]) - set(names["train_dataset"]["id"]) == {*map(str, UNUSABLE), "no text"}
    assert len(names["train_dataset"]) == report["plan"]["kept_cuts"]
    assert len(names["eval_dataset"]) == report["plan"]["validation"]["kept_cuts"] > len(names["train_dataset"])


def test_a_clean_dataset_gets_four_arguments_and_no_filter(measured, tmp_path, cli):
    manifest = hf.write_manifest(tmp_path / "cuts.jsonl", PAIRS)
    report = json.loads(cli("scan", manifest, *measured[1], "--json").stdout)
    (step,) = report["recommendation"]["steps"]
    assert eval(f"dict({step['code']})") == report["trainer"]["changes"]
    assert len(report["trainer"]["changes"]) == 4 and not report["trainer"]["confirmed"]


def test_without_a_dev_set_evaluation_keeps_every_clip_that_fits(measured, tmp_path):
    model, (_, path) = measured
    corpus = preflight.scan(hf.write_manifest(tmp_path / "cuts.jsonl", PAIRS), tokenizer=model)
    plan = preflight.confirm(preflight.plan(corpus, preflight.Profile.from_file(path)), preflight.hf.workload(model))
    test = hf.prepared_rows(model, [(30.0, "the quick fox " * 30), (3.0, "a fox"), (200.0, "a")])
    kept = preflight.hf.filter_dataset(test, plan, evaluation=True)
    assert [row["duration"] for row in kept] == [30.0, 3.0]
    trainer = hf.make_trainer(model, test[1:2] * 20, kept, tmp_path, max_steps=1, **plan.for_trainer().arguments)
    assert hf.peaks_of(trainer, "32MiB")[2]["eval_clips"] == 2


def test_another_dataset_with_larger_clips_is_neither_cut_down_nor_let_through(measured, tmp_path):
    model, (_, path) = measured
    corpus = preflight.scan(hf.write_manifest(tmp_path / "cuts.jsonl", PAIRS), tokenizer=model)
    plan = preflight.plan(corpus, preflight.Profile.from_file(path))
    with pytest.raises(preflight.InputError, match="clips of up to 6 s.*plan again"):
        preflight.hf.filter_dataset(hf.prepared_rows(model, [(6.0, "a fox")]), plan)


def test_another_sampling_rate_is_a_step_and_makes_check_unsafe(measured, tmp_path, cli):
    rows = [{"audio": wave(seconds, 48_000), "text": text} for seconds, text in PAIRS[:5]]
    datasets.Dataset.from_list(rows).save_to_disk(tmp_path / "data")
    report = json.loads(cli("scan", tmp_path / "data", *measured[1], "--json").stdout)
    names = {"train_dataset": datasets.load_from_disk(tmp_path / "data")}
    exec(report["paste"]["resample"], names)
    assert names["train_dataset"].features["audio"].sampling_rate == hf.RATE
    result = cli("check", tmp_path / "data", *measured[1], "--batch-size", 1)
    assert result.exit_code == 1 and "48000 Hz" in result.words and "resamples=true" in result.words


def test_clips_make_room_for_the_batches_that_wait_or_the_plan_is_refused(measured, tmp_path, cli):
    """An update of 64 holds 64 clips, whatever the batch size."""
    model, profile = measured
    common = hf.clips(400, 0.4, 2)
    manifest = hf.write_manifest(tmp_path / "tail.jsonl", [(8.0, "the quick fox " * 6), *common])
    how = ["--cpu", "--memory", "32MiB", "--model", f"hf:{model}", "--effective-batch-size", 64, "--json"]
    report = json.loads(cli("scan", manifest, *how).stdout)
    assert report["trainer"]["confirmed"] and [found["ids"] for found in report["plan"]["dropped"]] == [["clip-0"]]
    worst = hf.prepared_rows(model, common[:2])
    trainer = hf.make_trainer(
        model, worst[:1] * 127 + worst[1:], worst, tmp_path, max_steps=2, **report["trainer"]["changes"]
    )
    assert hf.peaks_of(trainer, "32MiB")[0] <= report["trainer"]["peak_bytes"]

    manifest = hf.write_manifest(tmp_path / "long.jsonl", hf.clips(20, 5, 8))
    result = cli("scan", manifest, *profile, "--effective-batch-size", 64)
    assert result.exit_code == 1 and "keeps all 64 batches of an update on the GPU" in result.words


def test_a_saved_plan_that_never_fitted_its_accumulation_is_refused():
    plan = preflight.Plan.from_file(ROOT / "tests/saved/plan-v1-trainer.json")
    with pytest.raises(preflight.NothingFits, match="needs 22 MiB in training, and 12 MiB are free"):
        plan.for_trainer()
    assert advice_for(plan).recommendation().state == "nothing_fits"


def test_a_version_1_profile_still_matches_its_model(tmp_path):
    profile = preflight.Plan.from_file(ROOT / "tests/saved/plan-v1-trainer.json").profile
    workload = preflight.hf.workload(hf.save_ctc(tmp_path))
    workload.train_step(preflight.Shape(1, 1.0, 5))
    assert require_workload(profile, workload) is None


def test_check_is_right_on_both_sides_of_the_largest_batch_size(measured, tmp_path, cli):
    model, _ = measured
    manifest, worst = hf.write_manifest(tmp_path / "cuts.jsonl", PAIRS), hf.prepared_rows(model, PAIRS[:2])

    def checked(size):
        how = ["--cpu", "--memory", "32MiB", "--model", f"hf:{model}", "--batch-size", size, "--accumulation-steps", 3]
        more = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 3, "max_steps": 2}
        clips = [worst[0]] * (6 * size - 3) + [worst[1]] * 3
        return cli("check", manifest, *how), hf.make_trainer(model, clips, worst[1:], tmp_path, **more)

    result, trainer = checked(5)
    assert result.exit_code == 0 and result.words.count("Safe: batch size 5 with 3 accumulation steps") == 1
    assert hf.peaks_of(trainer, "32MiB")
    result, trainer = checked(6)
    assert result.exit_code == 1 and "per_device_train_batch_size=3, gradient_accumulation_steps=6" in result.words
    with pytest.raises(torch.cuda.OutOfMemoryError):
        hf.peaks_of(trainer, "32MiB")


def test_check_judges_the_clips_and_the_evaluation_too(measured, tmp_path, cli):
    faulty = hf.write_manifest(tmp_path / "faulty.jsonl", [*PAIRS, *UNUSABLE])
    dev = hf.write_manifest(tmp_path / "dev.jsonl", hf.clips(900, 0.4, 3))

    def problems(*more):
        result = cli("check", faulty, *measured[1], "--batch-size", 2, "--json", *more)
        report = json.loads(result.stdout)
        assert result.exit_code == (not report["safe"])
        return report["problems"]

    assert problems() == ["clips_fail"] and problems("--filtered") == []
    assert problems("--filtered", "--dev", dev) == ["outputs_pile_up"]
    moved = ["--filtered", "--dev", dev, "--eval-accumulation-steps", 1]
    assert problems(*moved) == [] and problems(*moved, "--eval-batch-size", 64) == ["eval_batch_too_large"]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--batch-size", 2, "--max-duration", 100], "--max-duration is for a lhotse sampler"),
        (["--eval-batch-size", 2], "Add --batch-size N"),
        (["--batch-size", 2, "--eval-batch-size", 2], "Add --dev"),
        (["--batch-size", 2], "Add --model hf:NAME"),
    ],
)
def test_check_names_an_option_that_it_cannot_use(tmp_path, cli, more, message):
    result = cli("check", hf.write_manifest(tmp_path / "cuts.jsonl", PAIRS), "--cpu", *more)
    assert result.exit_code == 2 and message in result.words
