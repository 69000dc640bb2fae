"""Small Hugging Face models and datasets, and real Trainer runs under preflight's meter."""

import json
import os
import string
import sys

import numpy as np
import pytest
import torch

from preflight.probing.prober import open_meter

transformers = pytest.importorskip("transformers")

RATE = 16_000
SYMBOLS = ["<pad>", "<s>", "</s>", "<unk>", "|", "'", *string.ascii_lowercase]
WORDS = "the quick brown fox will see a little green tree and good books all week".split()
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
QUIET = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
CONVOLUTIONS = {"conv_dim": (16,) * 7, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}


def save_ctc(folder, family="Wav2Vec2", **settings):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps({symbol: number for number, symbol in enumerate(SYMBOLS)}))
    transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    if family == "Wav2Vec2Bert":
        transformers.SeamlessM4TFeatureExtractor().save_pretrained(folder)
        settings = {"output_hidden_size": 32, **settings}
    else:
        transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True).save_pretrained(folder)
        settings = {**CONVOLUTIONS, **settings}
    getattr(transformers, f"{family}Config")(vocab_size=len(SYMBOLS), **{**SMALL, **settings}).save_pretrained(folder)
    return str(folder)


def hub_folder(name, patterns=("*.json", "*.txt")):
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(name, allow_patterns=list(patterns))
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def save_small_whisper(folder):
    """Whisper's real processor and vocabulary around narrow layers."""
    real = hub_folder("openai/whisper-tiny")
    transformers.WhisperProcessor.from_pretrained(real).save_pretrained(folder)
    sizes = {"layers": 2, "attention_heads": 1, "ffn_dim": 256}
    narrow = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    transformers.WhisperConfig.from_pretrained(real, d_model=16, **narrow).save_pretrained(folder)
    return str(folder)


def clips(count, shortest, longest, seed=0, words_a_second=2.0):
    """Pairs of seconds and text. The first is the longest and has the most text."""
    generator = np.random.default_rng(seed)
    lengths = [longest, *np.round(generator.uniform(shortest, longest * 0.9, count - 1), 2).tolist()]
    words = [max(int(seconds * words_a_second), 1) for seconds in lengths]
    return [(seconds, " ".join((WORDS * 99)[:number])) for seconds, number in zip(lengths, words)]


def write_manifest(path, pairs):
    with open(path, "w") as file:
        for number, (seconds, text) in enumerate(pairs):
            cut = {"id": f"clip-{number}", "start": 0, "duration": seconds, "channel": 0, "type": "MonoCut"}
            said = {"id": cut["id"], "recording_id": cut["id"], "start": 0, "duration": seconds, "text": text}
            print(json.dumps({**cut, "supervisions": [said]}), file=file)
    return str(path)


def processor_of(folder):
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if hasattr(tokenizer, "set_prefix_tokens"):
        tokenizer.set_prefix_tokens(language="en", task="transcribe")
    return extractor, tokenizer


def prepared_rows(folder, pairs):
    extractor, tokenizer = processor_of(folder)
    name, generator = extractor.model_input_names[0], np.random.default_rng(0)
    return [
        {
            name: extractor(generator.standard_normal(round(seconds * RATE), np.float32), sampling_rate=RATE)[name][0],
            "labels": tokenizer(text).input_ids,
            "duration": seconds,
        }
        for seconds, text in pairs
    ]


class Collator:
    def __init__(self, extractor, **padding):
        self.extractor, self.padding, self.sizes = extractor, padding, []

    def __call__(self, rows):
        name = self.extractor.model_input_names[0]
        batch = self.extractor.pad([{name: row[name]} for row in rows], return_tensors="pt", **self.padding)
        labels = [torch.as_tensor(row["labels"]) for row in rows]
        batch["labels"] = torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100)
        self.sizes.append(len(rows))
        return batch


def build_model(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    family = transformers.AutoModelForSpeechSeq2Seq if config.is_encoder_decoder else transformers.AutoModelForCTC
    return family.from_config(config)


def make_trainer(folder, train, dev, output, model=None, kind=None, collator=None, **arguments):
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)  # transformers 4 leaves an earlier Trainer's there
    model = build_model(folder) if model is None else model
    extractor, prefix = processor_of(folder)[0], "Seq2Seq" * model.config.is_encoder_decoder
    args = getattr(transformers, f"{prefix}TrainingArguments")(str(output), use_cpu=True, **{**QUIET, **arguments})
    return (kind or getattr(transformers, f"{prefix}Trainer"))(
        model=model,
        args=args,
        train_dataset=train,
        eval_dataset=dev,
        data_collator=collator or Collator(extractor),
        processing_class=extractor,
        compute_metrics=lambda predicted: {"clips": len(predicted.label_ids)},
    )


def peaks_of(trainer, memory):
    """The peak bytes of ``train()`` and of ``evaluate()`` after it. Past ``memory``, they fail as on a card."""
    meter = open_meter("cpu", memory)
    meter.include(list(trainer.model.parameters()))
    with meter.measuring():
        trainer.train()
    training = meter.peak_bytes
    with meter.measuring():
        metrics = trainer.evaluate()
    print(f"peaks: {training}, {meter.peak_bytes}", file=sys.stderr)
    return training, meter.peak_bytes, metrics
