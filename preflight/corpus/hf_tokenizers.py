"""Hugging Face tokenizers, counting labels as training will: special tokens included.

The usual ones are loaded from their files without transformers, which would import torch.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from preflight.corpus.tokens import SAMPLE, Tokenizer, fingerprint
from preflight.errors import InputError
from preflight.extras import import_extra
from preflight.files import read_text
from preflight.token_unit import TokenUnit

if TYPE_CHECKING:
    import tokenizers
    from transformers import PreTrainedTokenizerBase

# Any language's token counts the same. Fine-tuning sets a language and a task, though the saved tokenizer has neither.
WHISPER_PREFIX = ("<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>")
WHISPER_END = "<|endoftext|>"
WORD_MARKS = ("Ġ", "▁", "|")
_SMALL_FILES = ["*.json", "*.txt", "*.model"]

Encode = Callable[[list[str]], list[list[int]]]


class HuggingFace(Tokenizer):
    gives_ids = True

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
        return self.encode_rows([text])[0]

    def encode_rows(self, texts: list[str]) -> list[list[int]]:
        return self._encode([text.encode("utf-8", "replace").decode() for text in texts]) if texts else []


def from_object(tokenizer: PreTrainedTokenizerBase) -> HuggingFace:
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


@cache
def local_folder(name: str) -> Path:
    """The folder itself, or a copy of a Hub model's configuration, processor and tokenizer, without its weights."""
    if os.path.isdir(name):
        return Path(name)
    if not is_hub_name(name):
        raise InputError(f"{name}: no such folder. Give a model's folder, or a name such as openai/whisper-small.")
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
        return msgspec.json.decode(read_text(path), type=dict)
    except msgspec.MsgspecError as error:
        raise InputError(f"{path}: {error}. Give a tokenizer.json or vocab.json, or save it again.") from None


def _from_tokenizer_json(content: dict[str, Any], name: str) -> HuggingFace:
    library = import_extra("tokenizers", "transformers", f"The tokenizer of {name}")
    try:
        backend = library.Tokenizer.from_buffer(msgspec.json.encode(content))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{name}: cannot load its tokenizer: {first_line(error)}. Save it again.") from None
    backend.no_truncation()
    backend.no_padding()
    around = [backend.token_to_id(token) for token in (*WHISPER_PREFIX, WHISPER_END)]
    unknown = backend.token_to_id(content["model"].get("unk_token") or "<unk>")
    encode = partial(_encode_with_backend, backend, [] if None in around else around)
    return HuggingFace(encode, backend.get_vocab(), unknown, name)


def _encode_with_backend(backend: tokenizers.Tokenizer, around: list[int], texts: list[str]) -> list[list[int]]:
    encode = getattr(backend, "encode_batch_fast", backend.encode_batch)  # without offsets; since tokenizers 0.20
    return [[*around[:-1], *row.ids, *around[-1:]] for row in encode(texts, add_special_tokens=not around)]


def _call(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[list[int]]:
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
    # A longer symbol swallows the spaces around it.
    encode = partial(_encode_characters, ids, re.compile(rf"\s*({longer})\s*"), ids[unknown], delimiter, upper)
    return HuggingFace(encode, ids, ids[unknown], name)


def _encode_characters(
    ids: dict[str, int], longer: re.Pattern[str], unknown: int, delimiter: str, upper: bool, texts: list[str]
) -> list[list[int]]:
    rows = []
    for text in texts:
        row: list[int] = []
        for place, part in enumerate(longer.split(text)):
            symbols = [part] if place % 2 else (part.upper() if upper else part).replace(" ", delimiter)
            row += [ids.get(symbol, unknown) for symbol in symbols]
        rows.append(row)
    return rows
