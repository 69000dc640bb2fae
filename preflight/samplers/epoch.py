"""One pass over a sampler's cuts, and the way back to any of its steps.

A position is a number of steps and a checksum of the cuts served in them. Going back replays the pass and compares
the checksum, so a source whose order changed is noticed. An indexed source replays only from a recent bookmark.
"""

from __future__ import annotations

import random
import zlib
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import TypedDict

from lhotse.cut import Cut

from preflight.corpus import lhotse_internals
from preflight.samplers import reading
from preflight.samplers.batching import Buckets, same_for_all_ranks

BOOKMARKS_A_BUFFER = 2  # going back reads the buffer and the cuts served since the bookmark


class Seeds(TypedDict):
    shuffle: int  # with the epoch in it
    source: list[int]
    turn: int  # for the source's own shuffles, which move on with each pass even if the epoch does not


class Bookmark(TypedDict):
    steps: int
    source: object
    waiting: list[list[object]]  # each bucket's cuts, by their address in the source
    waiting_checksum: int
    generator: tuple[object, ...]
    left_out: tuple[int, int, float]


class Position(TypedDict):
    seeds: Seeds
    steps: int
    checksum: int
    bookmark: Bookmark | None
    checksum_at_bookmark: int


@dataclass(frozen=True)
class Layout:
    """What decides the batches, beside the seeds."""

    cuts: Iterable[Cut]
    weights: reading.Weights | None
    keep: Callable[[Cut], bool] | None
    place: Callable[[Cut], int | None]
    on_skip: Callable[[Cut, int], None]
    sizes: Sequence[int]
    buffer_size: int
    shuffle: bool
    world_size: int


class Epoch:
    def __init__(self, layout: Layout, seeds: Seeds) -> None:
        self.seeds, self.steps, self.is_over = seeds, 0, False
        self.filtered_cuts, self.skipped_cuts, self.skipped_seconds = 0, 0, 0.0
        self._layout = layout
        reshuffle = seeds["shuffle"] if layout.shuffle and layout.weights is None else None
        self._source = reading.in_order(layout.cuts, seeds["source"], seeds["turn"], reshuffle)
        generator = random.Random(seeds["shuffle"])
        self._buckets = Buckets[Cut](layout.sizes, layout.buffer_size, generator, layout.shuffle, layout.world_size)
        self._first_step, self._checksums = 0, array("L", [0])
        self._bookmarks: deque[Bookmark] = deque()
        self._batches = same_for_all_ranks(self._drawn(), layout.world_size, duplicate)

    @classmethod
    def at(cls, layout: Layout, position: Position) -> Epoch | None:
        """The pass as it was at that position; None if these cuts no longer lead there."""
        for bookmark in [position["bookmark"], None] if position["bookmark"] else [None]:
            epoch = cls(layout, position["seeds"])
            if bookmark is None or epoch._open_at(bookmark, position["checksum_at_bookmark"]):
                while epoch.steps < position["steps"] and epoch.next_step():
                    epoch.forget_before(epoch.steps)
                if (epoch.steps, epoch._checksums[-1]) == (position["steps"], position["checksum"]):
                    return epoch
        return None

    def next_step(self) -> list[list[Cut]]:
        """A batch for each rank; none at the end."""
        batches = list(islice(self._batches, self._layout.world_size))
        if batches:
            self.steps += 1
            self._checksums.append(_checksum(chain(*batches), self._checksums[-1]))
        self.is_over = not batches
        return batches

    def position(self, steps: int) -> Position:
        """After that many steps, or as near to it as this pass has been."""
        steps = min(max(steps, self._first_step), self.steps)
        bookmark = next((mark for mark in reversed(self._bookmarks) if mark["steps"] <= steps), None)
        return {
            "seeds": self.seeds,
            "steps": steps,
            "checksum": self._checksums[steps - self._first_step],
            "bookmark": bookmark,
            "checksum_at_bookmark": self._checksums[bookmark["steps"] - self._first_step] if bookmark else 0,
        }

    def forget_before(self, steps: int) -> None:
        while len(self._bookmarks) > 2 and self._bookmarks[2]["steps"] <= steps:
            self._bookmarks.popleft()

    def _drawn(self) -> Iterator[list[Cut]]:
        layout, unmarked = self._layout, 0
        batches = self._buckets.batches(self._placed())
        salt = zlib.crc32(repr((self.seeds["source"][-1], self.seeds["turn"])).encode())
        for number in count(self._first_step * layout.world_size):
            steps, within_step = divmod(number, layout.world_size)
            if unmarked * BOOKMARKS_A_BUFFER >= layout.buffer_size and not within_step:
                self._mark(steps)
                unmarked = 0
            with reading.global_generators_from((salt + number) % 2**32):
                batch = next(batches, None)
            if batch is None:
                return
            unmarked += len(batch)
            yield batch

    def _placed(self) -> Iterator[tuple[int, Cut]]:
        layout = self._layout
        keep, place, cuts = layout.keep, layout.place, self._source
        if layout.weights is not None:
            cuts = layout.weights.drawn(cuts, self.seeds["shuffle"] + self.seeds["turn"])
        for cut in cuts:
            if keep is not None and not keep(cut):
                self.filtered_cuts += 1
            elif (number := place(cut)) is not None:
                yield number, cut
            else:
                self.skipped_cuts += 1
                self.skipped_seconds += cut.duration if 0 < cut.duration < float("inf") else 0.0
                layout.on_skip(cut, self.skipped_cuts)

    def _mark(self, steps: int) -> None:
        if self._buckets.is_exhausted or self._layout.weights is not None:
            return
        if (source := lhotse_internals.position_of(self._source)) is not None:
            waiting = self._buckets.waiting
            self._bookmarks.append(
                {
                    "steps": steps,
                    "source": source,
                    "waiting": [list(map(lhotse_internals.address_of, bucket)) for bucket in waiting],
                    "waiting_checksum": _checksum(chain(*waiting), 0),
                    "generator": self._buckets.generator.getstate(),
                    "left_out": (self.filtered_cuts, self.skipped_cuts, self.skipped_seconds),
                }
            )

    def _open_at(self, bookmark: Bookmark, checksum: int) -> bool:
        try:
            with reading.global_generators_from(0):
                lhotse_internals.move_to(self._source, bookmark["source"])
                cuts = iter(lhotse_internals.cuts_at(self._source, list(chain(*bookmark["waiting"]))))
        except Exception:  # another tree, or none with an index; a fault of the data comes up again in the replay
            return False
        waiting = [list(islice(cuts, len(part))) for part in bookmark["waiting"]]
        in_place = all(self._layout.place(cut) == number for number, part in enumerate(waiting) for cut in part)
        if not in_place or _checksum(chain(*waiting), 0) != bookmark["waiting_checksum"]:
            return False
        self._buckets.waiting[:] = waiting
        self._buckets.generator.setstate(bookmark["generator"])
        self.filtered_cuts, self.skipped_cuts, self.skipped_seconds = bookmark["left_out"]
        self.steps = self._first_step = bookmark["steps"]
        self._checksums[0] = checksum
        self._bookmarks.append(bookmark)
        return True


def _checksum(cuts: Iterable[Cut], start: int) -> int:
    return zlib.crc32("\n".join(map(_name, cuts)).encode("utf-8", "surrogatepass"), start)


def _name(cut: Cut) -> str:
    """``pad``, ``mix`` and ``truncate`` give a cut a random UUID, which is another in each run."""
    name = str(cut.id)
    if name[8:24:5] == "----" and (supervisions := cut.supervisions):
        return f"{supervisions[0].id} {supervisions[0].recording_id} {supervisions[0].text} {cut.duration}"
    return name


def duplicate(cut: Cut, number: int) -> Cut:
    return cut.with_id(f"{cut.id}_dup{number}")  # as lhotse names them
