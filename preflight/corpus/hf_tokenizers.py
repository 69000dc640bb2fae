"""Hugging Face tokenizers, counting labels as training will: special tokens included.

The usual ones are loaded from their files without transformers, which would import torch.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from preflight.corpus.tokenizers import SAMPLE, Tokenizer, fingerprint
from preflight.errors import InputError
from preflight.extras import import_extra
from preflight.files import read_text
from preflight.token_unit import TokenUnit

# Any language's token counts the same. Fine-tuning sets a language and a task, though the saved tokenizer has neither.
WHISPER_PREFIX = ("<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>")
WHISPER_END = "<|endoftext|>"
WORD_MARKS = ("Ġ", "▁", "|")
_SMALL_FILES = ["*.json", "*.txt", "*.model"]

Encode = Callable[[list[str]], list[list[int]]]


class HuggingFace(Tokenizer):
    def __init__(self, encode: Encode, vocabulary: dict[str, int], unknown_id: int | None, origin: str) -> None:
        self._encode, self.vocabulary_size = encode, len(vocabulary)
        # To count the words of rows that have labels but no text.
        self.word_starts = np.array([number for piece, number in vocabulary.items() if piece.startswith(WORD_MARKS)])
        special, sample = encode(["", SAMPLE])
        self.unknown_id = None if unknown_id in special else unknown_id  # Whisper's is its end token
        # By behaviour, so that a folder, its name on the Hub and the loaded object agree.
        identity = len(special), [token for token in sample if token not in special]
        path = os.path.abspath(origin) if os.path.exists(origin) else origin
        name = f"labels of {os.path.basename(path) or 'a tokenizer'}"
        name += f", {len(special)} special ones included" * bool(special)
        self.unit = TokenUnit(fingerprint("hf", repr(identity).encode()), name, path or None)

    def encode(self, text: str) -> Sequence[int]:
        return self._rows([text])[0]

    def encode_all(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        rows = self._rows(texts) if texts else []
        ids = np.fromiter((token for row in rows for token in row), np.int64)
        return ids, np.fromiter(map(len, rows), np.int64, len(rows))

    def _rows(self, texts: list[str]) -> list[list[int]]:
        return self._encode([text.encode("utf-8", "replace").decode() for text in texts])  # no lone surrogates


def from_object(tokenizer: Any) -> HuggingFace:
    """A loaded tokenizer, with the prefix that it is set to."""
    return HuggingFace(partial(_call, tokenizer), tokenizer.get_vocab(), tokenizer.unk_token_id, tokenizer.name_or_path)


def load(name: str) -> HuggingFace | None:
    """From a folder, a ``tokenizer.json`` or ``vocab.json``, or a name on the Hub. None for a model without one."""
    single = Path(name) if os.path.isfile(name) else None
    folder = single.parent if single else local_folder(name)
    settings = _read_json(folder / "tokenizer_config.json") if (folder / "tokenizer_config.json").exists() else {}
    files = [single] if single else [folder / "tokenizer.json", folder / "vocab.json"]
    file = next((file for file in files if file.exists()), None)
    if file is None and not settings:
        return None
    content = _read_json(file) if file else {}
    if isinstance(content.get("model"), dict) and "added_tokens" in content:
        return _from_tokenizer_json(content, name)
    by_character = settings.get("tokenizer_class") in (None, "Wav2Vec2CTCTokenizer", "Wav2Vec2Tokenizer")
    if content and by_character and not (folder / "merges.txt").exists():
        return _from_ctc_vocabulary(content, settings, name)
    transformers = import_extra("transformers", "transformers", f"The tokenizer of {name}")
    try:
        loaded = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise InputError(f"{name}: cannot load its tokenizer: {first_line(error)}") from None
    if "Whisper" in type(loaded).__name__:
        loaded.set_prefix_tokens(language="en", task="transcribe")
    loaded.name_or_path = name
    return from_object(loaded)


def is_hub_name(name: str) -> bool:
    """``owner/model``, unless it reads as a mistyped path."""
    match = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", name)
    return match is not None and not os.path.exists(name) and not name.endswith((".model", ".json", ".txt"))


def local_folder(name: str) -> Path:
    """The folder itself, or a copy of a Hub model's configuration, processor and tokenizer, without its weights."""
    if os.path.isdir(name):
        return Path(name)
    if not is_hub_name(name):
        raise InputError(
            f"{name}: no such folder. Give a saved model's folder, or a name such as openai/whisper-small."
        )
    return _download(name)


@cache
def _download(name: str) -> Path:
    hub = import_extra("huggingface_hub", "transformers", f"Loading {name}")
    try:
        return Path(hub.snapshot_download(name, allow_patterns=_SMALL_FILES))
    except Exception as error:  # the Hub's errors share no base class
        raise InputError(
            f"{name}: not a folder here, and the Hugging Face Hub did not give it ({first_line(error)}). "
            "Check the name, or give a folder written by save_pretrained."
        ) from None


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300]


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Save it again.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path}, line 1: expected a JSON object. Give a tokenizer.json or vocab.json.")
    return content


def _from_tokenizer_json(content: dict[str, Any], name: str) -> HuggingFace:
    tokenizers = import_extra("tokenizers", "transformers", f"The tokenizer of {name}")
    try:
        backend = tokenizers.Tokenizer.from_str(json.dumps(content))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{name}: cannot load its tokenizer: {first_line(error)}. Save it again.") from None
    backend.no_truncation()
    backend.no_padding()
    around = [backend.token_to_id(token) for token in (*WHISPER_PREFIX, WHISPER_END)]
    unknown = backend.token_to_id(content["model"].get("unk_token") or "<unk>")
    encode = partial(_encode_with_backend, backend, [] if None in around else around)
    return HuggingFace(encode, backend.get_vocab(), unknown, name)


def _encode_with_backend(backend: Any, around: list[int], texts: list[str]) -> list[list[int]]:
    encode = getattr(backend, "encode_batch_fast", backend.encode_batch)  # without offsets; since tokenizers 0.20
    return [[*around[:-1], *row.ids, *around[-1:]] for row in encode(texts, add_special_tokens=not around)]


def _call(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    return tokenizer(texts, verbose=False)["input_ids"]


def _from_ctc_vocabulary(vocabulary: dict[str, Any], settings: dict[str, Any], name: str) -> HuggingFace:
    """What ``Wav2Vec2CTCTokenizer`` does: a label for each character, or for each symbol of several."""

    def symbol(key: str, default: str) -> str:
        value = settings.get(key) or default
        return value["content"] if isinstance(value, dict) else value

    if settings.get("target_lang"):
        vocabulary = vocabulary.get(settings["target_lang"], vocabulary)
    if not all(type(number) is int for number in vocabulary.values()):
        raise InputError(f"{name}: expected a vocabulary of symbols and their numbers. Give a CTC model's vocab.json.")
    ids = dict(vocabulary)
    unknown = symbol("unk_token", "[UNK]" if "[UNK]" in ids else "<unk>")
    padding = symbol("pad_token", "[PAD]" if "[PAD]" in ids else "<pad>")
    for special in (symbol("bos_token", "<s>"), symbol("eos_token", "</s>"), unknown, padding):
        ids.setdefault(special, len(ids))
    longer = "|".join(map(re.escape, sorted((key for key in ids if len(key) > 1), key=len, reverse=True)))
    delimiter, upper = symbol("word_delimiter_token", "|"), bool(settings.get("do_lower_case"))
    encode = partial(_encode_characters, ids, re.compile(f"({longer})"), ids[unknown], delimiter, upper)
    return HuggingFace(encode, ids, ids[unknown], name)


def _encode_characters(
    ids: dict[str, int], longer: re.Pattern[str], unknown: int, delimiter: str, upper: bool, texts: list[str]
) -> list[list[int]]:
    rows = []
    for text in texts:
        row: list[int] = []
        parts = longer.split(text)
        for place, part in enumerate(parts):
            if place % 2:
                row.append(ids[part])
                continue
            # A longer symbol swallows the spaces around it.
            part = part.lstrip() if place else part
            part = part.rstrip() if place < len(parts) - 1 else part
            row += [ids.get(char, unknown) for char in (part.upper() if upper else part).replace(" ", delimiter)]
        rows.append(row)
    return rows
