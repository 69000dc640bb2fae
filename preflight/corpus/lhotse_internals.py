"""All that preflight knows of lhotse's internals, for versions 1.27 to 2. It does not import lhotse.

A lazy CutSet is a tree of nodes: files at the leaves, and filters, shuffles and muxes above them. A node of a class
that is not named here is never looked into, only iterated.
"""

from __future__ import annotations

import importlib.util
import os
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal

from preflight.errors import InputError

if TYPE_CHECKING:
    from lhotse.cut import Cut

Node = Any  # the classes, and their attributes, differ from one version to the next
Stage = Callable[[Iterator["Cut"]], Iterator["Cut"]]
CheckpointFault = Literal["not_indexed", "sampler_kind", "one_rank_only"]

_CHILD = ("iterator", "source")  # in lhotse 1, and in lhotse 2
_CHILDREN = ("iterators", "sources")
_MULTIPLEXERS = ("LazyIteratorMultiplexer", "LazyInfiniteApproximateMultiplexer")
_SHAR = ("LazySharIterator", "LazyIndexedSharIterator")


@dataclass(frozen=True)
class Branch:
    """A manifest's path, or something to iterate, and the steps that its cuts then go through."""

    origin: str | Iterable[Cut]
    stages: tuple[Stage, ...] = ()
    maps: bool = False  # a stage changes cuts, and does not only remove some
    repeats: bool = False
    is_shar: bool = False  # the manifest holds each cut's shape, and Shar keeps the rest in other files


def branches(cuts: Node, any_order: bool, above: Branch = Branch("")) -> Iterator[Branch]:  # noqa: B008
    """A CutSet taken apart. With ``any_order``, shuffles, muxes and repeats are looked through too."""
    node = _unwrapped(cuts)
    kind = _kind(node)
    if kind == "LazyFilter":
        above = replace(above, stages=(partial(filter, node.predicate), *above.stages))
    elif kind == "LazyMapper":
        stage = partial(map, partial(_mapped, node.fn, node.apply_fn))
        above = replace(above, stages=(stage, *above.stages), maps=True)
    elif kind == "LazyFlattener":
        above = replace(above, stages=(chain.from_iterable, *above.stages), maps=True)
    elif any_order and kind in ("LazyShuffler", "LazyRepeater", *_MULTIPLEXERS):
        above = replace(above, repeats=above.repeats or kind in ("LazyRepeater", _MULTIPLEXERS[1]))
    elif kind != "LazyIteratorChain" or (node.shuffle_iters and not any_order):
        # A filter or a map may read the fields that Shar keeps beside its manifests.
        whole = (any_order or not _shuffles(node)) and not (kind in _SHAR and above.stages and node.fields)
        paths = _files(node) if whole else []
        yield from (replace(above, origin=origin, is_shar=kind in _SHAR) for origin in paths or [_copy_for_scan(node)])
        return
    for child in _children(node):
        yield from branches(child, any_order, above)


def manifests_under(cuts: Node) -> list[str]:
    """Every local manifest that a CutSet reads, whatever it does with the cuts."""
    return [path for node in _nodes(cuts) for path in _files(node)]


def never_ends(cuts: Node) -> bool:
    node = _unwrapped(cuts)
    if _kind(node) == _MULTIPLEXERS[1] or (_kind(node) == "LazyRepeater" and node.times is None):
        return True
    endless = [never_ends(child) for child in _children(node)]
    return bool(endless) and (all if getattr(node, "stop_early", False) else any)(endless)


def require_finite(cuts: Node) -> None:
    if never_ends(cuts):
        raise InputError("The CutSet repeats for ever. Scan it before repeat() or infinite_mux(), with weights=.")


def parse_cut(record: dict[str, object]) -> Cut:
    from lhotse.serialization import deserialize_item  # loaded already: the caller gave a CutSet

    return deserialize_item(record)


def checkpoint_fault(sources: object, sampler: str = "bucketing", world_size: int = 1) -> CheckpointFault | None:
    """Why the installed lhotse cannot save and resume a stock sampler over these cuts; None if it can.

    ``sources`` is a path, a CutSet or a list of them, and ``sampler`` a kind as in ``SamplerSettings``.

    - ``sampler_kind``: lhotse 2 saves only its two dynamic samplers.
    - ``not_indexed``: and those only over manifests with an index.
    - ``one_rank_only``: and a state loads only on the rank that saved it, which stops loops that, like icefall's,
      save rank 0's for all.
    """
    spec = importlib.util.find_spec("lhotse")
    if not (spec and spec.origin and os.path.exists(os.path.join(os.path.dirname(spec.origin), "indexing.py"))):
        return None
    if sampler not in ("bucketing", "dynamic"):
        return "sampler_kind"
    if not all(map(is_indexed, sources if isinstance(sources, list | tuple) else [sources])):
        return "not_indexed"
    return "one_rank_only" if world_size > 1 else None


def is_indexed(source: object) -> bool:
    """Whether lhotse 2 reads any cut of this CutSet, manifest or Shar folder without those before it."""
    if not isinstance(source, str | os.PathLike):
        return bool(getattr(source, "has_constant_time_access", False))
    path = os.fspath(source)
    if os.path.isdir(path):
        shards = [name for name in os.listdir(path) if name.endswith((".jsonl", ".jsonl.gz", ".tar"))]
        return bool(shards) and all(is_indexed(os.path.join(path, name)) for name in shards)
    if path.endswith(".gz") and not (os.path.isfile(f"{path}.gzidx") and importlib.util.find_spec("indexed_gzip")):
        return False
    return path.endswith(".idxpack") or os.path.isfile(f"{path}.idx")


def _kind(node: Node) -> str:
    """The name of one of lhotse's own classes; a subclass may do anything."""
    return type(node).__name__ if type(node).__module__.startswith("lhotse.") else ""


def _unwrapped(cuts: Node) -> Node:
    while _kind(cuts) == "CutSet":
        cuts = cuts.data
    return cuts.values() if isinstance(cuts, dict) else cuts


def _is_lazy(node: Node) -> bool:
    return type(node).__name__.startswith("Lazy") or hasattr(node, "iter_children")


def _children(node: Node) -> list[Node]:
    held = vars(node) if _is_lazy(node) else {}
    return [*(held[name] for name in _CHILD if name in held), *(n for name in _CHILDREN for n in held.get(name, ()))]


def _nodes(cuts: Node) -> Iterator[Node]:
    yield (node := _unwrapped(cuts))
    for child in _children(node):
        yield from _nodes(child)


def _shuffles(node: Node) -> bool:
    return any(getattr(node, name, None) is True for name in ("shuffle", "shuffle_shards", "shuffle_iters"))


def _files(node: Node) -> list[str]:
    """The manifests of a leaf that gives the cuts in them as they are, if all are local."""
    kind, held = _kind(node), vars(node) if _is_lazy(node) else {}
    decoder = getattr(held.get("_decode"), "__name__", "deserialize_item")
    if decoder != "deserialize_item" or held.get("skip_decode_errors") or held.get("slice_length"):
        return []
    if kind in ("LazyManifestIterator", "LazyIndexedManifestIterator"):
        paths = [node.path]
    elif kind == "LazyPackedManifestIterator":
        paths = list(map(node.collection.path_for_shard, range(node.collection.sequence_count)))
    elif kind == "LazyIndexedSharIterator":
        paths = list(map(node._cuts_shard_path, range(node.num_shards)))
    elif kind == "LazySharIterator" and not any(node.cut_map_fns):
        paths = node.streams["cuts"]
    else:
        return []
    return list(map(os.fspath, paths)) if all(map(os.path.isfile, paths)) else []


def _mapped(function: Callable[[Cut], Cut], applies: Callable[[Cut], bool] | None, cut: Cut) -> Cut:
    return function(cut) if applies is None or applies(cut) else cut


def _copy_for_scan(node: Node) -> Node:
    """Iterating moves a tree's generators and counters on, which would change the user's first epoch."""
    node = _copied(node, _is_lazy)
    for part in filter(_kind, _nodes(node)):
        if _kind(part) == "LazyIteratorChain" and part.seed is None:
            part.seed = 0  # or it draws from the global generator
        if _kind(part) in _SHAR:
            part.split_for_dataloading = False  # a plan is for the shards of every rank
    return node


def _copied(cuts: Node, wanted: Callable[[Node], object]) -> Node:
    """A tree with a position and generators of its own. Cuts, functions and indexes are shared."""
    node = _unwrapped(cuts)
    if not (_is_lazy(node) and wanted(node)):
        return node
    twin = _twin(node)
    for name, value in vars(node).items():
        if name in _CHILD:
            value = _copied(value, wanted)
        elif name in _CHILDREN:
            value = [_copied(child, wanted) for child in value]
        elif name == "_iter_state":
            value = _twin(value)
        elif isinstance(value, deque):
            value = deque()
        elif isinstance(value, random.Random) or (name == "rng" and value in (None, random)):
            state, value = (value or random).getstate(), random.Random()
            value.setstate(state)
        vars(twin)[name] = value
    if _kind(node) == "LazyIteratorChain" and not is_indexed(node):
        twin._cum_lens = []  # or lhotse 2 first asks each source for its length, which a filter has not
    return twin


def _twin(value: Node) -> Node:
    """``copy.copy`` would give a node of lhotse's the very same ``__dict__``."""
    twin = object.__new__(type(value))
    vars(twin).update(vars(value))
    return twin
