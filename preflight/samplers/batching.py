"""From a stream of items, each with its bucket, to full batches that every rank gets the same number of."""

import math
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, islice
from typing import Generic, TypeVar

Item = TypeVar("Item")

STARTS_OVER = "The sampler state %s. So that no cut is skipped, epoch %d starts over and serves some again."


class Buckets(Generic[Item]):
    """Items that wait for a batch. Only a bucket's last batch is part-filled.

    ``buffer_size`` must be at least the sum of ``sizes``. Between two steps, ``waiting`` and ``generator`` are all of
    its state.
    """

    def __init__(
        self, sizes: Sequence[int], buffer_size: int, generator: random.Random, shuffle: bool, world_size: int
    ) -> None:
        self.waiting: list[list[Item]] = [[] for _ in sizes]
        self.generator, self.is_exhausted = generator, False
        self._sizes, self._buffer_size, self._shuffle, self._world_size = sizes, buffer_size, shuffle, world_size

    def batches(self, placed: Iterator[tuple[int, Item]]) -> Iterator[list[Item]]:
        buckets, sizes = self.waiting, self._sizes
        held, chosen = sum(map(len, buckets)), 0
        for emitted in count():
            if not self.is_exhausted:
                wanted = self._buffer_size - held
                for number, item in islice(placed, wanted):
                    buckets[number].append(item)
                    wanted -= 1
                held, self.is_exhausted = self._buffer_size - wanted, wanted > 0
            if not held:
                return
            # The ranks of one step share a bucket where they can, so that none waits for a slower one.
            if emitted % self._world_size == 0 or len(buckets[chosen]) < sizes[chosen]:
                rounding = math.ceil if self.is_exhausted else math.floor
                ready = [rounding(len(bucket) / size) for bucket, size in zip(buckets, sizes)]
                chosen = self.generator.choices(range(len(sizes)), ready)[0]
            batch = _draw(buckets[chosen], sizes[chosen], self.generator if self._shuffle else None)
            held -= len(batch)
            yield batch


def _draw(bucket: list[Item], size: int, generator: random.Random | None) -> list[Item]:
    if generator is None:
        batch = bucket[:size]
        del bucket[:size]
        return batch
    batch = []
    for _ in range(min(size, len(bucket))):
        place = int(generator.random() * len(bucket))
        bucket[place], bucket[-1] = bucket[-1], bucket[place]
        batch.append(bucket.pop())
    return batch


def same_for_all_ranks(
    batches: Iterable[list[Item]], world_size: int, duplicate: Callable[[Item, int], Item]
) -> Iterator[list[Item]]:
    """Make the number of batches a multiple of the world size by halving the largest of the last ones.

    Half a batch fits wherever the batch did. Only when the last ones are all single items is one served twice.
    """
    last: deque[list[Item]] = deque()
    total = 0
    for batch in batches:
        last.append(batch)
        total += 1
        if len(last) > 8 * (world_size - 1):
            yield last.popleft()
    for number in range(-total % world_size):
        largest = max(last, key=len)
        if len(largest) > 1:
            last.append(largest[len(largest) // 2 :])
            del largest[len(largest) // 2 :]
        else:
            last.append([duplicate(last[number][0], number)])
    yield from last
