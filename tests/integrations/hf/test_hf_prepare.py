"""``preflight.hf.prepare`` on the Trainers that people write, each then trained under the same memory limit."""

import doctest
import inspect
import logging
from collections import Counter
from dataclasses import dataclass

import hf_models as hf
import numpy as np
import pytest
import torch
from hf_models import transformers

import preflight
import preflight.hf
from preflight.integrations.hf.workload import grouping_arguments

datasets = pytest.importorskip("datasets")
soundfile = pytest.importorskip("soundfile")
PAIRS = hf.clips(40, 0.4, 3)


@pytest.fixture(scope="module")
def wav2vec2(tmp_path_factory):
    return hf.save_ctc(tmp_path_factory.mktemp("wav2vec2"))


@pytest.fixture(scope="module")
def rows(wav2vec2):
    return hf.prepared_rows(wav2vec2, PAIRS)


def noise(seconds, rate=hf.RATE):
    return np.random.default_rng(0).standard_normal(round(seconds * rate), np.float32) / 10


def arguments(folder, kind=transformers.TrainingArguments, **more):
    return kind(str(folder), use_cpu=True, **(hf.QUIET | more))


def sizes_of(args):
    return args.per_device_train_batch_size, args.gradient_accumulation_steps


@dataclass
class CtcCollator:
    """Audio and labels are padded apart, by the processor."""

    processor: object

    def __call__(self, rows):
        batch = self.processor.pad([{"input_values": row["input_values"]} for row in rows], return_tensors="pt")
        labels = self.processor.pad(labels=[{"input_ids": row["labels"]} for row in rows], return_tensors="pt")
        batch["labels"] = labels["input_ids"].masked_fill(labels.attention_mask.ne(1), -100)
        return batch


def test_the_usual_xlsr_script_gains_one_line(wav2vec2, rows, tmp_path, capsys):
    processor = transformers.Wav2Vec2Processor(*hf.processor_of(wav2vec2))
    unusable = [*hf.prepared_rows(wav2vec2, [(0.1, "a"), (0.3, "a" * 12)]), rows[1] | {"labels": [5, 99]}]
    table = datasets.Dataset.from_list([*unusable, *rows * 2]).remove_columns("duration")
    table = table.add_column("input_length", [len(values) for values in table["input_values"]])
    model = hf.build_model(wav2vec2)
    model.freeze_feature_encoder()
    args = arguments(
        tmp_path,
        per_device_train_batch_size=20,
        gradient_accumulation_steps=2,
        per_device_eval_batch_size=64,
        gradient_checkpointing=True,
        eval_strategy="epoch",
        num_train_epochs=2,
        learning_rate=3e-4,
        **grouping_arguments(),
    )
    trainer = transformers.Trainer(
        model,
        args,
        CtcCollator(processor),
        table,
        table.select(range(43)),
        processing_class=processor.feature_extractor,
        compute_metrics=lambda predicted: {"clips": len(predicted.label_ids)},
    )
    before = args.to_dict()
    plan = preflight.hf.prepare(trainer, "32MiB")

    changed = {name for name, value in args.to_dict().items() if value != before[name]}
    assert changed == set(plan.for_trainer().changes) and len(changed) == 4 and plan.for_trainer().confirmed
    assert np.prod(sizes_of(args)) == 40 and 1 < args.per_device_train_batch_size < 20
    assert {found.kind: found.ids for found in plan.dropped} == {
        "label_past_vocabulary": ("row 2",),
        "too_short_for_model": ("row 0",),
        "too_few_frames": ("row 1",),
    }
    said = " ".join(capsys.readouterr().err.split())
    assert "leaves out 3 of 83 clips" in said and "row 2" in said and "leave out 1 of 43 dev clips" in said
    _, _, metrics = hf.peaks_of(trainer, "32MiB")
    assert (trainer.state.global_step, len(trainer.train_dataset), metrics["eval_clips"]) == (4, 80, 42)


@dataclass
class WhisperCollator:
    """The model adds the start token itself, so it is cut off."""

    processor: object
    start_token: int

    def __call__(self, rows):
        features = [{"input_features": row["input_features"]} for row in rows]
        batch = self.processor.feature_extractor.pad(features, return_tensors="pt")
        padded = self.processor.tokenizer.pad([{"input_ids": row["labels"]} for row in rows], return_tensors="pt")
        labels = padded["input_ids"].masked_fill(padded.attention_mask.ne(1), -100)
        batch["labels"] = labels[:, 1:] if (labels[:, 0] == self.start_token).all().item() else labels
        return batch


def test_the_usual_whisper_script_gains_one_line(tmp_path):
    folder = hf.save_small_whisper(tmp_path / "whisper")
    processor = transformers.WhisperProcessor(*hf.processor_of(folder))
    pairs = [*hf.clips(7, 2, 12, words_a_second=0.5), (0.1, "a " * 450)]
    table = datasets.Dataset.from_list(hf.prepared_rows(folder, pairs)).remove_columns("duration").with_format("numpy")
    model = hf.build_model(folder)
    more = {"per_device_train_batch_size": 6, "gradient_checkpointing": True, "max_steps": 1}
    more |= {"predict_with_generate": True, "generation_max_length": 8}
    trainer = transformers.Seq2SeqTrainer(
        model,
        arguments(tmp_path, transformers.Seq2SeqTrainingArguments, **more),
        WhisperCollator(processor, model.config.decoder_start_token_id),
        table,
        table.select(range(2)),
        processing_class=processor.feature_extractor,
        compute_metrics=lambda predicted: {"clips": len(predicted.label_ids)},
    )
    plan = preflight.hf.prepare(trainer, "220MiB", progress=False)
    assert plan.corpus.seconds.tolist() == pytest.approx([seconds for seconds, _ in pairs], abs=0.011)
    assert [(found.kind, found.ids) for found in plan.dropped] == [("too_many_tokens", ("row 7",))]
    assert np.prod(sizes_of(trainer.args)) == 6 and hf.peaks_of(trainer, "220MiB")[2]["eval_clips"] == 2

    # A test set with far more labels than the dev set is kept whole, and fits.
    test = hf.prepared_rows(folder, [(20.0, "a " * 440)] * 2)
    assert len(preflight.hf.filter_dataset(test, plan, evaluation=True)) == 2
    assert plan.for_trainer().worst_eval_batch.tokens == 448


@pytest.mark.parametrize("family", ["Wav2Vec2", "AST"])
def test_audio_classification(wav2vec2, tmp_path, family):
    if family == "AST":
        extractor = transformers.ASTFeatureExtractor(max_length=256, num_mel_bins=32)
        config = transformers.ASTConfig(max_length=256, num_mel_bins=32, num_labels=3, **hf.SMALL)
    else:
        extractor, config = (
            hf.processor_of(wav2vec2)[0],
            transformers.AutoConfig.from_pretrained(wav2vec2, num_labels=3),
        )
    clips = [
        {
            "input_values": extractor(noise(seconds), sampling_rate=hf.RATE).input_values[0],
            "label": n % 3,
            "remark": text,
        }
        for n, (seconds, text) in enumerate(PAIRS)
    ]
    table, memory = datasets.Dataset.from_list(clips), "5MiB" if family == "AST" else "40MiB"

    def make():
        model = transformers.AutoModelForAudioClassification.from_config(config)
        args = arguments(tmp_path, per_device_train_batch_size=40, num_train_epochs=1)
        return transformers.Trainer(model, args, None, table, table.select(range(9)), processing_class=extractor)

    with pytest.raises(torch.cuda.OutOfMemoryError):
        hf.peaks_of(make(), memory)
    plan = preflight.hf.prepare(trainer := make(), memory, progress=False)
    assert not plan.dropped and np.prod(sizes_of(trainer.args)) == 40
    assert hf.peaks_of(trainer, memory)[0] <= plan.for_trainer().peak_bytes


@pytest.mark.parametrize("vary", [False, True])
def test_an_audio_language_model_with_a_prompt_and_padding_to_multiples(tmp_path, vary):
    from benchmarks import audio_language_model as parts

    pairs = [*hf.clips(12, 0.5, 9), (1.0, "the fox " * 20)]
    files = [{"path": str(tmp_path / f"{number}.wav"), "text": text} for number, (_, text) in enumerate(pairs)]
    for row, (seconds, _) in zip(files, pairs):
        soundfile.write(row["path"], noise(seconds), hf.RATE)
    processor = parts.processor_for([text for _, text in pairs], 300)
    collator = parts.Collator(processor, 32)

    def collate(batch):
        with torch.utils._python_dispatch._disable_current_modes():  # on a GPU, the collator's own work is not there
            made = collator(batch)
        return {name: value.clone(memory_format=torch.contiguous_format) for name, value in made.items()}

    trainer = transformers.Trainer(
        parts.build_model(vocabulary=4000, audio_width=8, audio_layers=1, width=16, layers=1),
        arguments(tmp_path, per_device_train_batch_size=6, num_train_epochs=2, remove_unused_columns=False),
        collate,
        datasets.Dataset.from_list(files),
        {"first": files[:2], "second": files[-2:]},
        processing_class=processor,
    )
    plan = preflight.hf.prepare(trainer, "64MiB", vary_batch_size=vary, progress=False)
    collator.served.clear()
    assert hf.peaks_of(trainer, "64MiB")[0] > 0.6 * plan.budget.usable_bytes
    batches = collator.served[:-2]
    assert Counter(path for batch in batches for path in batch) == {row["path"]: 2 for row in files}
    assert trainer.args.gradient_accumulation_steps > 1 and max(map(len, batches)) <= 6


def test_a_stream_keeps_later_clips_that_fit_and_counts_the_others(wav2vec2, tmp_path, caplog):
    extractor, tokenizer = hf.processor_of(wav2vec2)
    pairs = [*hf.clips(10, 0.5, 1.5), (2.9, "the quick fox " * 3), (200.0, "a fox"), *hf.clips(5, 0.5, 1)]

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (
                {"audio": {"array": noise(seconds), "sampling_rate": hf.RATE}, "text": text} for seconds, text in pairs
            )

    def collate(batch):
        served.extend(len(row["audio"]["array"]) for row in batch)
        return hf.Collator(extractor)(
            [{"input_values": row["audio"]["array"], "labels": tokenizer(row["text"]).input_ids} for row in batch]
        )

    served, args = [], arguments(tmp_path, per_device_train_batch_size=8, max_steps=2, remove_unused_columns=False)
    trainer = transformers.Trainer(hf.build_model(wav2vec2), args, collate, Stream())
    preflight.hf.prepare(trainer, "32MiB", sample_rows=10, progress=False)
    served.clear()
    trainer.eval_dataset = list(Stream())[:1]
    with caplog.at_level(logging.WARNING, "preflight"):
        hf.peaks_of(trainer, "32MiB")
    assert round(2.9 * hf.RATE) in served and len(served) >= 16 and 200 * hf.RATE not in served
    assert "has left out 1 of 12 clips so far. The last, of 200 s" in caplog.text


def test_an_overridden_training_step_is_what_is_measured(wav2vec2, rows, tmp_path):
    class TwoViews(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            doubled = {name: torch.cat([value, value]) for name, value in inputs.items()}
            return super().training_step(model, doubled, num_items_in_batch)

    trainer = hf.make_trainer(wav2vec2, [rows[0]] * 12, rows[:2], tmp_path, kind=TwoViews, max_steps=1)
    preflight.hf.prepare(trainer, "40MiB", progress=False)
    assert sizes_of(trainer.args) == (2, 4) and hf.peaks_of(trainer, "40MiB")


def test_a_small_batch_grows_and_the_effective_batch_stays(wav2vec2, rows, tmp_path):
    more = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 6, "max_steps": 1}
    trainer = hf.make_trainer(wav2vec2, rows, rows[:2], tmp_path, **more)
    preflight.hf.prepare(trainer, "64MiB", progress=False)
    trainer.data_collator.sizes.clear()
    trainer.train()
    assert sizes_of(trainer.args) == (6, 1) and trainer.data_collator.sizes[0] == 6
    assert trainer.args.per_device_eval_batch_size == 8


def test_a_resume_with_varying_batch_sizes_gets_the_same_batches(wav2vec2, rows, tmp_path):
    def trained(checkpoint=None):
        more = {"per_device_train_batch_size": 10, "num_train_epochs": 1, "save_strategy": "steps", "save_steps": 1}
        trainer = hf.make_trainer(wav2vec2, rows, None, tmp_path, **more)
        plan = preflight.hf.prepare(trainer, "24MiB", vary_batch_size=True, progress=False)
        trainer.data_collator.sizes.clear()
        trainer.train(checkpoint)
        return plan, trainer.data_collator.sizes, trainer.args.gradient_accumulation_steps

    plan, sizes, steps = trained()
    again, rest, _ = trained(str(tmp_path / "checkpoint-1"))
    assert sum(sizes) == len(rows) and len(set(sizes)) > 1 and rest == sizes[steps:]
    assert again.confirmed and again.profile.train.measurements[0] == plan.profile.train.measurements[0]


def test_a_large_loss_stops_it_and_leaves_the_trainer_alone(wav2vec2, rows, tmp_path):
    clips = [*rows[:8], *hf.prepared_rows(wav2vec2, [(30.0, "the fox " * 30)])]
    trainer = hf.make_trainer(wav2vec2, clips, None, tmp_path)
    with pytest.raises(preflight.PreflightError, match="(?s)would leave out .*row 8.*max_loss="):
        preflight.hf.prepare(trainer, "24MiB", progress=False)
    assert trainer.train_dataset is clips and sizes_of(trainer.args) == (8, 1)


def test_the_examples_in_the_docstrings_run(wav2vec2, rows, tmp_path):
    hf.hub_folder("openai/whisper-tiny")
    names = {"preflight": preflight, "train_dataset": rows[1:9]}
    names["trainer"] = hf.make_trainer(wav2vec2, rows[1:9], rows[1:3], tmp_path)
    for name in sorted(preflight.hf.__all__, key=lambda name: name != "prepare"):
        test = doctest.DocTestParser().get_doctest(inspect.getdoc(getattr(preflight.hf, name)), {}, name, None, 0)
        test.globs = names
        assert test.examples and not doctest.DocTestRunner().run(test, clear_globs=False).failed
