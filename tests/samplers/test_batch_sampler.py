"""``plan.batch_sampler``: every row once, every batch within the budget, on any number of ranks."""

import pickle
from itertools import chain, islice

import pytest
from builders import Cost, heavy_tailed, sentence
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import preflight

COST = Cost()


def dataset(count, seed=0):
    lengths = heavy_tailed(count, seed, longest=60).tolist()
    return [{"duration": seconds, "text": sentence(int(14 * seconds), row)} for row, seconds in enumerate(lengths)]


def cost_of(rows):
    return COST(preflight.Shape(len(rows), max(row["duration"] for row in rows), max(len(row["text"]) for row in rows)))


@settings(max_examples=20)
@given(st.integers(1, 400), st.integers(1, 5), st.integers(0, 9), st.booleans())
def test_ranks_share_every_row_in_batches_that_fit(count, world_size, seed, shuffle):
    rows = dataset(count, seed)
    plan = preflight.plan(preflight.scan(rows), COST.profile(), "96MiB")
    samplers = [plan.batch_sampler(rows, shuffle, seed, world_size, rank) for rank in range(world_size)]
    batches = [list(sampler) for sampler in samplers]
    assert {len(each) for each in (*batches, *samplers)} == {len(samplers[0])}
    served = list(chain.from_iterable(chain(*batches)))
    assert set(served) == set(range(count)) and len(served) < count + world_size
    room = plan.budget.usable_bytes - (world_size > 1) * plan.profile.model.gradient_bytes
    assert all(cost_of([rows[row] for row in batch]) <= room for batch in chain(*batches))


def test_epochs_differ_and_repeat_and_a_loader_takes_it():
    rows = dataset(500)
    sampler = preflight.plan(preflight.scan(rows), COST.profile()).batch_sampler(rows)
    twin = pickle.loads(pickle.dumps(sampler))
    next(iter(sampler))  # a look at one batch, perhaps on one rank only, is no epoch
    epochs = [list(sampler), list(islice(sampler, len(sampler))), list(islice(sampler, 3)), list(sampler)]
    assert len({str(epoch[:3]) for epoch in epochs}) == 4
    for number, epoch in enumerate(epochs):
        twin.set_epoch(number)
        assert list(twin)[: len(epoch)] == list(twin)[: len(epoch)] == epoch
    assert sum(DataLoader(rows, batch_sampler=sampler, collate_fn=len)) == 500


def test_rows_that_the_plan_never_saw_go_alone_or_are_skipped_aloud(caplog):
    rows = dataset(200)
    plan = preflight.plan(preflight.scan(rows), COST.profile(limits=preflight.Limits(frames=preflight.FrameRule())))
    later = [(100.0, "fits alone"), (900.0, "too long"), (float("nan"), "invalid"), (0.02, "too few frames")]
    sampler = plan.batch_sampler([*rows, *({"duration": seconds, "text": text} for seconds, text in later)])
    assert [200] in list(sampler) and sampler.skipped_rows.tolist() == [201, 202, 203]
    assert "Skipping 3 rows" in caplog.text and "'row 201'" in caplog.text


def test_misuse_is_refused():
    rows = dataset(20)
    plan = preflight.plan(preflight.scan(rows), COST.profile())
    with pytest.raises(preflight.InputError, match="same tokenizer"):
        plan.batch_sampler(rows, tokenizer=str.split)
    with pytest.raises(preflight.InputError, match="rank < world_size"):
        plan.batch_sampler(rows, world_size=2, rank=2)
    with pytest.raises(preflight.NothingFits, match="No row"):
        plan.batch_sampler([{"duration": 900.0, "text": "a"}])
