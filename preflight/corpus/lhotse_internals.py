"""All that preflight knows of lhotse's internals, for versions 1.27 to 2. It does not import lhotse.

A lazy CutSet is a tree of nodes: files at the leaves, and filters, shuffles and muxes above them. A node of a class
that is not named here is never looked into, only iterated.
"""

from __future__ import annotations

import copy
import importlib.util
import mmap
import operator
import os
import random
import re
import struct
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from preflight.errors import InputError

if TYPE_CHECKING:
    from lhotse import CutSet
    from lhotse.cut import Cut
    from lhotse.dataset.sampling.base import CutSampler

Node = Any  # the classes, and their attributes, differ from one version to the next
Stage = Callable[[Iterator["Cut"]], Iterator["Cut"]]
CheckpointFault = Literal["not_indexed", "sampler_kind", "one_rank_only", "skips_files"]

_CHILD = ("iterator", "source")  # in lhotse 1, and in lhotse 2
_CHILDREN = ("iterators", "sources")
_MULTIPLEXERS = ("LazyIteratorMultiplexer", "LazyInfiniteApproximateMultiplexer")
_AT_START: dict[str, object] = {
    **dict.fromkeys(("_position", "_global_position", "_current_position", "_inner_position", "_source_offset"), 0),
    **dict.fromkeys(("_current_iter_idx", "_current_shard", "_current_epoch"), 0),
    **dict.fromkeys(("_iter_order", "_global_seed", "_rng_state", "_exhausted", "_active_outer_token")),
    **dict.fromkeys(("_restored", "_source_exhausted"), False),
    "_startup": True,
}
_SHAR = ("LazySharIterator", "LazyIndexedSharIterator")


@dataclass(frozen=True)
class Branch:
    """A manifest's path, or something to iterate, and the steps that its cuts then go through."""

    origin: str | Iterable[Cut]
    stages: tuple[Stage, ...] = ()
    maps: bool = False  # a stage changes cuts, and does not only remove some
    repeats: bool = False
    is_shar: bool = False  # the manifest holds each cut's shape, and Shar keeps the rest in other files
    share: float | None = None  # its weight in the muxes above it, out of 1

    def cuts(self, first: int | None = None) -> Iterator[Cut]:
        """What comes of the origin's cuts, or of only its ``first``."""
        from lhotse.lazy import LazyManifestIterator

        origin = LazyManifestIterator(self.origin) if isinstance(self.origin, str) else self.origin
        cuts: Iterator[Cut] = islice(origin, first)
        for stage in self.stages:
            cuts = stage(cuts)
        return cuts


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
    for number, child in enumerate(_children(node)):
        share = above.share
        if kind in _MULTIPLEXERS:
            share = (1.0 if share is None else share) * node.weights[number] / sum(node.weights)
        yield from branches(child, any_order, replace(above, share=share))


def is_cutset(source: object) -> bool:
    return _kind(source) == "CutSet"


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


def audio_tolerance_seconds() -> float:
    """lhotse pads audio that falls short of its cut by less than this, and fails on the rest."""
    if (loaded := sys.modules.get("lhotse.audio.utils")) is not None:
        return loaded.get_audio_duration_mismatch_tolerance()
    return float(os.environ.get("LHOTSE_AUDIO_DURATION_MISMATCH_TOLERANCE") or _default_audio_tolerance())


@cache
def _default_audio_tolerance() -> float:
    """It was 0.025 s up to 1.30, and is 0.5 s from 1.32."""
    spec = importlib.util.find_spec("lhotse")
    source = (
        Path(spec.origin).with_name("audio").joinpath("utils.py").read_text("utf-8") if spec and spec.origin else ""
    )
    found = re.search(r"_MISMATCH_TOLERANCE: Seconds = ([\d.]+)", source)
    return float(found[1]) if found else 0.5


def checkpoint_fault(sources: object, sampler: str = "bucketing", world_size: int = 1) -> CheckpointFault | None:
    """Why the installed lhotse cannot save and resume a stock sampler over these cuts; None if it can.

    ``sources`` is a path, a CutSet or a list of them, and ``sampler`` a kind as in ``SamplerSettings``.

    - ``sampler_kind``: lhotse 2 saves only its two dynamic samplers.
    - ``not_indexed``: and those only over manifests with an index.
    - ``one_rank_only``: and a state loads only on the rank that saved it, which stops loops that, like icefall's,
      save rank 0's for all.
    - ``skips_files``: in a chain, the files not yet reached are saved at the end of the epoch before, and skipped.
    """
    spec = importlib.util.find_spec("lhotse")
    if not (spec and spec.origin and os.path.exists(os.path.join(os.path.dirname(spec.origin), "indexing.py"))):
        return None
    if sampler not in ("bucketing", "dynamic"):
        return "sampler_kind"
    inputs = sources if isinstance(sources, list | tuple) else [sources]
    if not all(map(is_indexed, inputs)):
        return "not_indexed"
    if world_size > 1:
        return "one_rank_only"
    chains = (node for source in inputs for node in _nodes(source) if _kind(node) == "LazyIteratorChain")
    is_chained = len(inputs) > 1 or any(len(_children(node)) > 1 and not node.shuffle_iters for node in chains)
    return "skips_files" if is_chained else None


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


def pack_manifests(path: str) -> list[str]:
    """The cut manifests that an ``.idxpack`` holds the indexes of, in its order."""
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as pack:
            magic, version, _, _, _, sequences_at, sequences, segments_at = struct.unpack_from("<8sIIQQQQQ", pack)
            if magic != b"IDXPACK2" or not 2 <= version <= 4:
                raise ValueError
            names = []
            for number in range(sequences):
                (segment,) = struct.unpack_from("<Q", pack, sequences_at + 16 * number)
                start, _, length = struct.unpack_from("<QQI", pack, segments_at + 56 * segment)
                names.append(pack[start : start + length].decode())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    except (ValueError, OverflowError, struct.error):
        raise InputError(f"{path}: not a whole index pack of lhotse 2. Name the manifests themselves.") from None
    manifests = [name for name in dict.fromkeys(names) if re.search(r"\.jsonl?(\.gz)?$", name)]
    if not manifests:
        raise InputError(f"{path}: this index pack lists no manifest. Name the manifests themselves.")
    # Shar keeps its other fields in JSON lines too.
    return [name for name in manifests if os.path.basename(name).startswith("cuts.")] or manifests


# The order in which a sampler reads its source


def own_seeds(cuts: Node) -> list[int]:
    """A number for each node whose order is not fixed by a seed, drawn as that node would, without moving it."""
    from lhotse.dataset.dataloading import resolve_seed

    def drawn(source: random.Random | str | None) -> int:
        if isinstance(source, str):
            return resolve_seed(source)
        return _same_generator(source).getrandbits(31)

    return [drawn(getattr(node, name)) for node, name in _unseeded(_copied(cuts, _kind))]


def in_fixed_order(
    cuts: Node, seeds: Sequence[int], turn: int, eager: Callable[[list[Cut]], list[Cut]] | None
) -> Iterable[Cut]:
    """A copy whose shuffles and muxes follow ``seeds`` and ``turn`` alone. ``eager`` orders the lists of cuts in it."""
    tree = _copied(cuts, _kind, eager)
    for number, (node, name) in enumerate(_unseeded(tree)):
        generator = random.Random(f"{seeds[number % len(seeds)]} {number} {turn}")
        setattr(node, name, generator if name == "rng" else generator.getrandbits(30))
    for node in list(_own_nodes(tree)):
        _set_known(node, dict.fromkeys(("epoch", "num_iters", "num_times_iterated"), turn))
        if _kind(node) == "LazyRepeater" and is_indexed(node):
            node.source = _Rewinding(node.source)
    _rewind(tree)
    return tree


def splits_shards(cuts: Node) -> bool:
    """Whether each rank reads other shards."""
    return any(_kind(node) == "LazySharIterator" and node.split_for_dataloading for node in _nodes(cuts))


def position_of(tree: Node) -> object:
    """Where an indexed tree is in its pass, as plain values; None if lhotse cannot say."""
    if not (is_indexed(tree) and all(_kind(node) and node.is_checkpointable for node in _nodes(tree))):
        return None
    return tree.state_dict()


def move_to(tree: Node, position: object) -> None:
    tree.load_state_dict(copy.deepcopy(position))


def address_of(cut: Cut) -> object:
    """What :func:`cuts_at` finds a cut of an indexed tree by."""
    return getattr(cut, "_graph_origin", None)


def cuts_at(tree: Node, addresses: Sequence[Any]) -> list[Cut]:
    """They are read in the files' order, since going back in a gzipped one means inflating much of it again."""
    found = {place: tree[addresses[place]] for place in sorted(range(len(addresses)), key=addresses.__getitem__)}
    return [found[place] for place in range(len(addresses))]


class _Rewinding:
    """Below a repeat. lhotse 2 would save the position that a file had at the end of the round before, if this round
    has not come to it yet, and a resume would then skip the whole file."""

    def __init__(self, tree: Node) -> None:
        self.tree, self._restored = tree, False

    def __getattr__(self, name: str) -> object:
        return getattr(self.tree, name)

    def __len__(self) -> int:
        return len(self.tree)

    def __getitem__(self, address: object) -> Cut:
        return self.tree[address]

    def __iter__(self) -> Iterator[Cut]:
        if not self._restored:
            _rewind(self.tree)
        self._restored = False
        return iter(self.tree)

    def load_state_dict(self, position: object) -> None:
        self.tree.load_state_dict(position)
        self._restored = True


def _rewind(tree: Node) -> None:
    for node in _own_nodes(tree):
        _set_known(node, _AT_START | {"_buffer": deque()})
        if hasattr(node, "_iter_state"):
            _set_known(node._iter_state, _AT_START)
        if isinstance(vars(node).get("source"), _Rewinding):
            node.source._restored = False


def _set_known(node: Node, values: Mapping[str, object]) -> None:
    for name in values.keys() & vars(node).keys():
        setattr(node, name, values[name])


# Samplers


@dataclass(frozen=True)
class SamplerParts:
    """What one of lhotse's samplers reads, and does to the cuts and the batches."""

    sides: tuple[CutSet, ...]  # two for paired cuts; none for a sampler that is made of others
    keep: Callable[[Cut], bool] | None
    transforms: tuple[Callable[[CutSet], CutSet], ...]
    limits: Node  # holds max_duration and max_cuts, unless it is a constraint of another kind
    weights: Sequence[float] | None
    num_samples: int | None


def parts_of(sampler: CutSampler) -> SamplerParts:
    held = vars(sampler)
    stores = [held[name] for name in ("data_source", "source_cuts", "target_cuts") if name in held]
    cuts = [store._orig_items for store in stores] or held.get("cuts") or held.get("cut_sets") or ()
    keep = held.get("_filter_fn")
    return SamplerParts(
        sides=tuple(cuts) if isinstance(cuts, list | tuple) else (cuts,),
        keep=None if type(keep).__name__ == "_filter_nothing" else keep,
        transforms=tuple(held.get("_transforms", ())),
        limits=held.get("time_constraint") or held.get("constraint") or sampler,
        weights=held.get("weights"),
        num_samples=held.get("num_samples"),
    )


def batches_of_all_ranks(sampler: Node) -> Iterator[CutSet]:
    """Each rank builds every rank's batch and picks its own by index; a slice as the rank picks them all."""
    chosen: list[CutSet] = []

    def keep_all(batches: list[CutSet]) -> None:
        chosen[:] = batches
        raise _Picked

    sampler.rank, sampler._log_diagnostics = slice(None), keep_all
    iter(sampler)
    while True:
        try:
            next(sampler)
        except _Picked:
            yield from chosen
        except StopIteration:
            return


class _Picked(Exception):
    """Leaves lhotse's ``__next__`` before it treats the list of batches as one."""


# Walking and copying trees


def _kind(node: Node) -> str:
    """The name of one of lhotse's own classes; a subclass may do anything."""
    return type(node).__name__ if type(node).__module__.startswith("lhotse.") else ""


def _unwrapped(cuts: Node) -> Node:
    while _kind(cuts) == "CutSet" or isinstance(cuts, _Rewinding):
        cuts = cuts.tree if isinstance(cuts, _Rewinding) else cuts.data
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


def _own_nodes(tree: Node) -> Iterator[Node]:
    """The lazy nodes that ``_copied(cuts, _kind)`` made: lhotse's own, down to the first that is not."""
    if _kind(tree := _unwrapped(tree)) and _is_lazy(tree):
        yield tree
        for child in _children(tree):
            yield from _own_nodes(child)


def _unseeded(tree: Node) -> list[tuple[Node, str]]:
    """Each node and attribute that holds a generator, or a seed that is no number."""
    held = [(node, name) for node in _own_nodes(tree) for name in ("rng", "seed") if name in vars(node)]
    return [(node, name) for node, name in held if not isinstance(getattr(node, name), int)]


def _same_generator(generator: random.Random | None) -> random.Random:
    twin = random.Random()
    twin.setstate((generator or random).getstate())
    return twin


def _shuffles(node: Node) -> bool:
    return any(getattr(node, name, None) is True for name in ("shuffle", "shuffle_shards", "shuffle_iters"))


def _files(node: Node) -> list[str]:
    """The manifests of a leaf that gives the cuts in them as they are, if all are local."""
    kind, held = _kind(node), vars(node) if _is_lazy(node) else {}
    decoder = getattr(held.get("_decode"), "__name__", "deserialize_item")
    if decoder != "deserialize_item" or held.get("skip_decode_errors") or held.get("slice_length"):
        return []
    if kind == "LazyManifestIterator":
        paths = [node.path]
    elif kind == "LazyIndexedManifestIterator":
        paths = [node.path]
        if os.path.isfile(node.path) and not os.fspath(node.path).endswith(".gz"):
            _require_fresh_index(os.fspath(node.path), int(node._reader._offsets[-1]))
    elif kind == "LazyPackedManifestIterator":
        paths = list(map(node.collection.path_for_shard, range(node.collection.sequence_count)))
    elif kind == "LazyIndexedSharIterator":
        paths = list(map(node._cuts_shard_path, range(node.num_shards)))
    elif kind == "LazySharIterator" and not any(node.cut_map_fns):
        paths = node.streams["cuts"]
    else:
        return []
    return list(map(os.fspath, paths)) if all(map(os.path.isfile, paths)) else []


def _require_fresh_index(path: str, indexed_bytes: int) -> None:
    if indexed_bytes != os.path.getsize(path):
        raise InputError(
            f"{path}: its .idx is of an earlier version of the file, so lhotse would lose cuts or fail. "
            f"Delete the .idx, or make it again: lhotse index jsonl {path}"
        )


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


def _copied(
    cuts: Node, wanted: Callable[[Node], object], eager: Callable[[list[Cut]], list[Cut]] | None = None
) -> Node:
    """A tree with a position and generators of its own. Cuts, functions and indexes are shared."""
    node = _unwrapped(cuts)
    if not (_is_lazy(node) and wanted(node)):
        return eager(node) if eager and isinstance(node, list) else node
    twin = _twin(node)
    for name, value in vars(node).items():
        if name in _CHILD:
            value = _copied(value, wanted, eager)
        elif name in _CHILDREN:
            value = [_copied(child, wanted, eager) for child in value]
        elif name == "_iter_state":
            value = _twin(value)
        elif isinstance(value, deque):
            value = deque()
        elif isinstance(value, random.Random) or (name == "rng" and value in (None, random)):
            value = _same_generator(value)
        setattr(twin, name, value)
    if _kind(node) == "LazyIteratorChain" and not (is_indexed(node) and operator.length_hint(node)):
        twin._cum_lens = []  # or lhotse 2 first asks each source for its length, which a filter has not
    return twin


def _twin(value: Node) -> Node:
    """``copy.copy`` would give a node of lhotse's the very same ``__dict__``."""
    twin = object.__new__(type(value))
    vars(twin).update(vars(value))
    return twin
