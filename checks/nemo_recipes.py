"""What the NeMo checks share: the recipes of a NeMo checkout, and a tokenizer for a corpus."""

import json
from pathlib import Path

import sentencepiece
from omegaconf import OmegaConf

RECIPES = {
    "ctc": "fastconformer/fast-conformer_ctc_bpe.yaml",
    "transducer": "fastconformer/fast-conformer_transducer_bpe.yaml",
    "hybrid": "fastconformer/hybrid_transducer_ctc/fastconformer_hybrid_transducer_ctc_bpe.yaml",
    "canary": "speech_multitask/fast-conformer_aed.yaml",
}


def recipe_path(checkout, name):
    return Path(checkout, "examples/asr/conf", RECIPES[name])


def recipe(checkout, name, folder):
    """With the data of benchmarks.recordings.write_speech, through NeMo's lhotse loader."""
    config = OmegaConf.load(recipe_path(checkout, name))
    config.model.tokenizer.dir = str(folder)
    for section, manifest in (("train_ds", "train.json"), ("validation_ds", "dev.json")):
        own = {"manifest_filepath": str(folder / manifest), "use_lhotse": True, "num_workers": 0, "pin_memory": False}
        config.model[section].merge_with(own)
    config.model.test_ds = None
    config.model.log_prediction = False
    return config


def write_tokenizer(folder, pieces):
    """In the layout of NeMo's process_asr_text_tokenizer.py."""
    texts = [json.loads(line)["text"] for line in (folder / "train.json").read_text().splitlines()]
    prefix = str(folder / "tokenizer")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_prefix=prefix, vocab_size=pieces, bos_id=-1, eos_id=-1, minloglevel=2
    )
    (folder / "vocab.txt").write_text(Path(f"{prefix}.vocab").read_text())
    return f"{prefix}.model"
