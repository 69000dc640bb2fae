"""The arrays and texts inside a row or a batch of any layout."""

import math
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any

from preflight.corpus.cutsets import is_cut

DEEPEST = 6
USUAL_RATE = 16_000

Path = tuple[Any, ...]


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each array, text, number, cut or audio decoder, with the keys that lead to it."""
    if len(path) == DEEPEST or shape_of(value, path) or is_cut(value) or hasattr(value, "get_all_samples"):
        yield path, value
        return
    if isinstance(value, Mapping):
        parts: Any = value.items()
    elif isinstance(value, list | tuple):
        parts = enumerate(value)
    else:
        parts = getattr(value, "__dict__", {}).items()
    if not parts:
        yield path, value
    for key, part in parts:
        yield from leaves(part, (*path, key))


def leaf_at(value: Any, path: Path) -> Any:
    """None where this row has no such part."""
    for key in path:
        if isinstance(value, list | tuple):
            value = value[key] if key < len(value) else None
        else:
            value = (value if isinstance(value, dict | Mapping) else getattr(value, "__dict__", {})).get(key)
    return value


def shape_of(value: Any, path: Path = ("inside",)) -> tuple[int, ...]:
    """Of a tensor, an array or a list of numbers; empty for anything else. A row itself is never such a list."""
    if isinstance(value, list) and path and value:
        inner = () if isinstance(value[0], Number) else isinstance(value[0], list) and shape_of(value[0]) or None
        return () if inner is None else (len(value), *inner)
    shape = getattr(value, "shape", ())
    return tuple(shape) if isinstance(shape, tuple) else ()


def size_of(batch: Any) -> int:
    """Enough to tell which of two batches is the larger: its numbers, or if it has none, its audio and text."""
    found = [leaf for _, leaf in leaves(batch)]
    numbers = sum(math.prod(shape) for shape in map(shape_of, found) if shape)
    samples = sum(round(leaf.duration * USUAL_RATE) for leaf in found if is_cut(leaf))
    return numbers or samples + sum(len(leaf) for leaf in found if isinstance(leaf, str))
