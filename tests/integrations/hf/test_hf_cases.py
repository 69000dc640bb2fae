"""What Whisper and HuBERT users ran into, and what the command tells them. The models are narrow, the cards small."""

import json
import re
import subprocess
import sys

import hf_models as hf
import pytest
import torch
from click.testing import CliRunner
from hf_models import transformers

import preflight
import preflight.hf
from preflight.cli import main
from preflight.units import MiB

datasets = pytest.importorskip("datasets")


def opening(report):
    return " ".join(" ".join(report.splitlines()[:15]).split())


@pytest.fixture(autouse=True)
def narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return hf.save_small_whisper(tmp_path_factory.mktemp("whisper"))


def test_whisper_on_a_stream_gets_its_batch_size_and_accumulation(whisper, tmp_path, capsys):
    rows = hf.prepared_rows(whisper, hf.clips(12, 2, 20, words_a_second=0.5))
    rows = [row | {"labels": [label % 500 for label in row["labels"]]} for row in rows]
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
    config = transformers.AutoConfig.from_pretrained(whisper, vocab_size=500, **tokens)  # 448 labels are then quick
    stream = datasets.IterableDataset.from_generator(lambda: iter(rows * 8))
    asked = {"per_device_train_batch_size": 16, "gradient_checkpointing": True, "max_steps": 2}
    trainer = hf.make_trainer(
        whisper, stream, None, tmp_path, transformers.WhisperForConditionalGeneration(config), **asked
    )
    plan = preflight.hf.run(trainer, "96MiB", sample_rows=20, measure_remedies=False, progress=False)
    answer = plan.for_trainer()
    size, steps = answer.arguments["per_device_train_batch_size"], answer.arguments["gradient_accumulation_steps"]
    assert size * steps == 16 and 1 < size <= answer.largest_batch_size < 2 * size
    preflight.hf.show(plan)
    report = capsys.readouterr().out
    words = opening(report)
    assert re.search(r"The fixed cost is [\d.]+ MiB: weights .* gradients .* optimizer state", words)
    assert f"The largest batch size is {answer.largest_batch_size} " in words and "padded to 30 s" in words
    assert f"per_device_train_batch_size={size}, gradient_accumulation_steps={steps}," in words
    assert not re.search("max.duration|max-cut-seconds|group_by_length|preflight fix|checkpointing=|optim=", report)

    # Rows past the sample are held to the model's limits alone.
    labels = rows[0]["labels"][:4] + [257] * 444
    later = [rows[1] | change for change in ({"duration": 29.0}, {"duration": 31.0}, {"labels": labels})]
    later.append(rows[1] | {"labels": [*labels, 257]})
    kept = preflight.hf.filter_dataset(datasets.IterableDataset.from_generator(lambda: iter(later + rows * 8)), plan)
    assert [(row["duration"], len(row["labels"]) == 448) for row in kept.take(3)] == [
        (29.0, False),
        (rows[1]["duration"], True),
        (20.0, False),
    ]
    trained = hf.make_trainer(whisper, kept, rows[:2], tmp_path, trainer.model, max_steps=1, **answer.arguments)
    assert hf.peaks_of(trained, "96MiB")[0] <= answer.peak_bytes


def test_whisper_where_nothing_fits_is_told_which_change_would(whisper, tmp_path, cli):
    manifest = hf.write_manifest(tmp_path / "cuts.jsonl", hf.clips(12, 2, 20, words_a_second=0.1))
    command = ["scan", manifest, "--cpu", "--memory", "28MiB", "--model", f"hf:{whisper}"]
    result = cli(*command)
    assert result.exit_code == 1 and "Nothing fits" in result.words
    assert "is 14 MiB: weights 3.5 MiB, gradients 3.5 MiB, optimizer state 6.9 MiB" in result.words
    assert not re.search("shorter|max.duration", result.words)
    ranked = [item.split(": ") for item in re.search(r"best first: (.*?)\.", result.words)[1].split("; ")]
    sizes = [int(size.replace("none", "0")) for _, size in ranked]
    assert sizes == sorted(sizes, reverse=True) and sizes[0] > sizes[-1]
    assert {"gradient checkpointing", "bf16", "freeze_encoder", "optimizer adafactor"} < set(dict(ranked))
    assert dict(ranked)["freeze_encoder"] != "none" or torch.__version__ < "2.1"  # no fused attention on the CPU
    assert cli(*command, "--option", "freeze_encoder=true").exit_code == (dict(ranked)["freeze_encoder"] == "none")


@pytest.fixture(scope="module")
def hubert(tmp_path_factory):
    """A large vocabulary, and a dev set that nobody capped."""
    folder = tmp_path_factory.mktemp("hubert")
    model, dev = hf.save_ctc(folder / "model", "Hubert"), [*hf.clips(60, 0.5, 4, seed=1), (90.0, "the fox " * 90)]
    train = hf.write_manifest(folder / "train.jsonl", hf.clips(40, 0.5, 3))
    command = ["scan", train, "--dev", hf.write_manifest(folder / "dev.jsonl", dev), "--json"]
    how = ["--cpu", "--memory", "40MiB", "--model", f"hf:{model}", "--option", "vocabulary=1000"]
    result = CliRunner().invoke(main, [*command, *how, "--save-profile", str(folder / "profile.json")])
    assert result.exit_code == 0, result.output
    return model, dev, [*command[:-1], "--profile", str(folder / "profile.json")], json.loads(result.stdout)


def test_hubert_hears_of_its_longest_dev_clip_and_its_stored_logits(hubert, cli):
    *_, command, report = hubert
    words = opening(cli(*command).stdout)
    assert "The longest dev clip, clip-60 (90.0 s), does not fit." in words
    assert "keeps the logits of all 60 dev clips on the GPU: up to 92 MiB at any batch size" in words
    assert "eval_accumulation_steps=1," in words and "def keep_eval(inputs, labels):" in words
    assert report["trainer"]["eval_keep"]["ceilings"][0]["max_seconds"] > 10  # the GPU's limit, not the 4 s seen
    assert report["trainer"]["stored_output_bytes"] == pytest.approx(2 * 60 * 199 * 1000 * 4, rel=0.01)
    assert "flags" not in report["paste"]


def test_hubert_evaluation_fails_at_batch_size_1_and_passes_with_the_pasted_code(hubert, tmp_path):
    folder, pairs, _, report = hubert
    config = transformers.AutoConfig.from_pretrained(folder, vocab_size=1000)
    train, dev = (datasets.Dataset.from_list(hf.prepared_rows(folder, part)) for part in (hf.clips(40, 0.5, 3), pairs))
    pasted = {"train_dataset": train, "eval_dataset": dev}
    exec(f"{report['paste']['filter']}\nargs = dict({report['paste']['changes']})", pasted)
    assert (len(pasted["train_dataset"]), len(pasted["eval_dataset"])) == (40, 60)

    def run(**changes):
        arguments = {**pasted["args"], "max_steps": 1, **changes}
        model = transformers.HubertForCTC(config)
        return hf.peaks_of(
            hf.make_trainer(folder, train, pasted["eval_dataset"], tmp_path, model, **arguments), "40MiB"
        )

    with pytest.raises(torch.cuda.OutOfMemoryError):
        run(per_device_eval_batch_size=1, eval_accumulation_steps=None)
    _, peak, metrics = run()
    assert metrics["eval_clips"] == 60 and peak <= report["trainer"]["eval_peak_bytes"] <= 40 * MiB


def test_hubert_checkpointing_mismatch_is_not_called_out_of_memory(hubert, tmp_path):
    class OlderHubert(transformers.HubertForCTC):
        def activation_checkpointing_enable(self):
            raise AssertionError("not reached: the Trainer passes an argument")

        gradient_checkpointing_enable = activation_checkpointing_enable

    folder = hubert[0]
    model = OlderHubert(transformers.AutoConfig.from_pretrained(folder))
    rows = hf.prepared_rows(folder, hf.clips(4, 0.5, 1))
    trainer = hf.make_trainer(folder, rows, None, tmp_path, model, gradient_checkpointing=True)
    with pytest.raises(
        preflight.InputError, match="TypeError.* not an out-of-memory error.* does not match transformers"
    ):
        preflight.hf.run(trainer, "40MiB")


def test_a_tighter_length_limit_is_priced_in_batch_size(hubert, tmp_path, cli):
    manifest = hf.write_manifest(tmp_path / "tail.jsonl", [(7.0, "the fox " * 5), *hf.clips(200, 0.5, 3)])
    profile = hubert[2][-2:]
    size = re.search(
        r"batch size: .*4 s loses 7(?:.0)? s \(\S+\) and gives (\d+)",
        cli("scan", manifest, *profile, "--details").words,
    )[1]
    tighter = json.loads(cli("scan", manifest, *profile, "--max-cut-seconds", 4, "--json").stdout)
    assert tighter["trainer"]["largest_batch_size"] >= int(size) > 1


def test_a_saved_profile_answers_again_without_torch_or_transformers(hubert):
    *_, command, report = hubert
    code = "import sys; sys.modules.update(torch=None, transformers=None); from preflight.cli import main; main()"

    def answer(*more):
        done = subprocess.run([sys.executable, "-c", code, *command, "--json", *more], capture_output=True, check=True)
        return json.loads(done.stdout)["trainer"]

    assert answer()["arguments"] == report["trainer"]["arguments"] and not answer()["confirmed"]
    larger = answer("--memory", "80MiB", "--effective-batch-size", "48", "--world-size", "2")
    size, steps = (larger["arguments"][name] for name in ("per_device_train_batch_size", "gradient_accumulation_steps"))
    assert size * steps * 2 == 48 and larger["largest_batch_size"] > report["trainer"]["largest_batch_size"]
