"""From a stream of items, each with its bucket, to full batches that every rank gets the same number of."""

import math
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")


def draw_batches(
    placed: Iterator[tuple[int, Item]],
    sizes: Sequence[int],
    buffer_size: int,
    generator: random.Random,
    shuffle: bool,
    world_size: int,
) -> Iterator[list[Item]]:
    """Only a bucket's last batch is part-filled. ``buffer_size`` must be at least the sum of ``sizes``."""
    buckets: list[list[Item]] = [[] for _ in sizes]
    waiting, exhausted, chosen, emitted = 0, False, 0, 0
    while True:
        if not exhausted:
            wanted = buffer_size - waiting
            for number, item in islice(placed, wanted):
                buckets[number].append(item)
                wanted -= 1
            waiting, exhausted = buffer_size - wanted, wanted > 0
        if not waiting:
            return
        # The ranks of one step share a bucket where they can, so that none waits for a slower one.
        if emitted % world_size == 0 or len(buckets[chosen]) < sizes[chosen]:
            rounding = math.ceil if exhausted else math.floor
            ready = [rounding(len(bucket) / size) for bucket, size in zip(buckets, sizes)]
            chosen = generator.choices(range(len(sizes)), ready)[0]
        batch = _draw(buckets[chosen], sizes[chosen], generator if shuffle else None)
        waiting, emitted = waiting - len(batch), emitted + 1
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
    count = 0
    for batch in batches:
        last.append(batch)
        count += 1
        if len(last) > 8 * (world_size - 1):
            yield last.popleft()
    for number in range(-count % world_size):
        largest = max(last, key=len)
        if len(largest) > 1:
            last.append(largest[len(largest) // 2 :])
            del largest[len(largest) // 2 :]
        else:
            last.append([duplicate(last[number][0], number)])
    yield from last
