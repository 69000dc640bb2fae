"""``prepare`` on map-style datasets."""

import copy
import itertools
import logging
import random
from functools import partial

import loops
import numpy as np
import pytest
import soundfile
import torch
from builders import MiB, sentence
from hypothesis import given, settings
from hypothesis import strategies as st
from loops import MEMORY, Model, collate, fills, ids_of, training
from torch.utils import data
from torch.utils.data import DataLoader

import preflight
from preflight.corpus.tokenizers import Tokenizer
from preflight.samplers.prepare.rows import row_batches, scan_rows

ROWS = loops.rows()
EVERY_ID = list(range(len(ROWS)))


def prepared(loader, step, **options):
    return preflight.prepare(loader, step, **{"memory": MEMORY, "device": "cpu", "progress": False} | options)


def plain(rows=ROWS, **options):
    return DataLoader(rows, **{"collate_fn": collate} | options)


def test_each_epoch_serves_every_row_in_full_batches_and_in_a_new_order():
    model, rows = Model(), loops.rows(800)
    original = plain(rows, batch_size=2, shuffle=True, drop_last=True, timeout=0, generator=torch.Generator())
    loader = prepared(original, training(model))
    first, second = list(loader), list(loader)
    assert loader.plan.confirmed and len(loader) == len(first)
    assert ids_of(first) == ids_of(second) == list(range(800)) and first[0]["ids"] != second[0]["ids"]
    assert max(fills(model, first, loader)) <= 1 and np.median(fills(model, first, loader)) > 0.8
    assert loader.generator is original.generator and loader.dataset is rows and len(original) == 400


def test_a_collator_that_pads_to_multiples_and_adds_a_prompt_stays_in_the_budget():
    model, padding = Model(), partial(collate, prompt=30, audio_multiple=loops.RATE, text_multiple=16)
    loader = prepared(plain(loops.rows(400), shuffle=True, collate_fn=padding), training(model))
    assert 0.9 < max(fills(model, [*loader, *loader], loader)) <= 1


@pytest.mark.parametrize(
    "generator", [random, random.Random(1), random.SystemRandom()], ids=["global", "own", "hidden"]
)
def test_random_augmentation_is_measured_at_its_worst(generator):
    model = Model(per_token=0, per_sample=600)
    loader = prepared(plain(loops.Perturbed(ROWS[:60], generator), shuffle=True), training(model))
    assert 0.85 < max(fills(model, [batch for _ in range(20) for batch in loader], loader)) <= 1


def test_a_length_drawn_from_a_range_is_measured_at_its_top():
    class Cropped(loops.Perturbed):
        def __getitem__(self, number):
            row = self.items[number]
            return row | {"audio": row["audio"][: round(len(row["audio"]) * np.random.uniform(0.2, 1))]}

    corpus, _ = scan_rows(plain(Cropped(ROWS)), Tokenizer(), None, progress=False)
    assert corpus.seconds == pytest.approx([seconds for seconds, _ in loops.sizes(150)], rel=0.01)


@pytest.mark.parametrize("cost", [{"per_sample": 600, "per_token": 0}, {"per_sample": 20, "per_token": 300_000}])
def test_a_model_that_pays_nothing_for_padding_is_measured_on_full_rows(cost):
    class Packed(Model):
        def bytes_for(self, batch):
            own = [rows[number] for number in batch["ids"]]
            return sum(self.per_sample * len(row["audio"]) + self.per_token * len(row["text"]) for row in own)

    model, rows = Packed(**cost), loops.rows(400)
    loader = prepared(plain(rows, shuffle=True), training(model))
    assert 0.8 < max(fills(model, [batch for _ in range(10) for batch in loader], loader)) <= 1


def test_tokens_are_counted_as_the_collator_makes_them():
    def as_bytes(batch):
        return collate([row | {"text": row["text"].encode()} for row in batch], prompt=5, text_multiple=4)

    rows = [row | {"text": "த " * 6} if row["id"] % 31 == 7 else row for row in ROWS]
    model = Model(per_sample=20, per_token=100_000)
    loader = prepared(plain(rows, shuffle=True, collate_fn=as_bytes), training(model))
    assert loader.plan.corpus.tokens.tolist() == [as_bytes([row])["labels"].shape[1] for row in rows]
    assert 0.9 < max(fills(model, [*loader, *loader], loader)) <= 1


def test_a_second_text_counts_though_nobody_named_it():
    rows = [row | {"translation": sentence(90 if row["id"] % 23 == 0 else 5) + " a"} for row in ROWS]

    def both(batch):
        longest = max(len(row["translation"]) for row in batch)
        own = collate(batch)
        return own | {"labels": torch.nn.functional.pad(own["labels"], (0, longest))}

    model = Model()
    loader = prepared(plain(rows, shuffle=True, collate_fn=both), training(model))
    assert 0.8 < max(fills(model, [batch for _ in range(5) for batch in loader], loader)) <= 1


def test_a_collator_that_crops_to_the_shortest_row_is_not_measured_on_a_short_one():
    def cropping(batch):
        shortest = min(len(row["audio"]) for row in batch)
        return collate([row | {"audio": row["audio"][:shortest]} for row in batch])

    model = Model(per_token=0, per_sample=600)
    loader = prepared(plain(shuffle=True, collate_fn=cropping), training(model))
    assert 0.8 < max(fills(model, [batch for _ in range(5) for batch in loader], loader)) <= 1


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(1, 9), st.floats(0.6, 5), st.integers(2, 90), st.floats(0, 1))
def test_no_real_batch_is_worse_than_those_that_are_run(seed, cuts, seconds, tokens, weight):
    """Whether audio and text are padded apart, joined into one sequence, or not padded at all."""
    rows = loops.rows(60, seed)
    corpus, _ = scan_rows(plain(rows), Tokenizer(), None, progress=False)
    within = np.flatnonzero((corpus.seconds <= seconds) & (corpus.tokens <= tokens))
    made = row_batches(rows, partial(sorted, key=lambda row: row["id"]), corpus).load(
        preflight.Shape(cuts, seconds, tokens)
    )
    assert all(len(batch) == cuts for batch in made)
    if len(within):
        groups = [[row["id"] for row in batch] for batch in made]
        joined = weight * corpus.seconds * 12 + (1 - weight) * corpus.tokens
        assert set(itertools.chain(*groups)) <= set(within)
        assert max(joined[group].max() for group in groups) == pytest.approx(joined[within].max())
        assert max(joined[group].mean() for group in groups) >= 0.98 * joined[within].max()
        apart = [(corpus.seconds[group].max(), corpus.tokens[group].max()) for group in groups]
        assert cuts == 1 or (corpus.seconds[within].max(), corpus.tokens[within].max()) in apart


def test_training_is_the_same_afterwards():
    def trained(measure):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        model, dataset, losses, count = Model(), loops.Perturbed(ROWS[:40], random.Random(3)), [], 0
        optimizer = torch.optim.Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)

        def step(batch):
            nonlocal count
            losses.append((loss := model(batch)).item())
            loss.backward()
            optimizer.step(), schedule.step(), optimizer.zero_grad()
            count += 1

        if measure:
            prepared(plain(dataset), step, device=None)
        for batch in itertools.islice(plain(dataset), 4):
            step(batch)
        return losses, count, model.weight.item(), len(dataset[0]["audio"]), random.random(), np.random.rand()

    assert trained(measure=True) == trained(measure=False)


def test_the_datasets_memory_is_not_the_steps():
    def wasteful(batch):
        torch.empty(2 * MEMORY, dtype=torch.uint8)
        return collate(batch)

    loader, usual = (prepared(plain(ROWS[:40], collate_fn=fn), training(Model())) for fn in (wasteful, collate))
    assert loader.plan.buckets == usual.plan.buckets


@pytest.mark.parametrize("after_training", [True, False])
def test_validation_leaves_room_for_gradients_and_optimizer_state(after_training):
    model = Model(weights=2 * MiB)  # 8 MiB, and three times that for its gradients and Adam
    if after_training:
        prepared(plain(), training(model))
    loader = prepared(plain(), torch.no_grad()(model), training=False)
    batches = list(loader)
    assert ids_of(batches) == EVERY_ID and not loader.plan.profile.notes
    assert 24 * MiB < max(map(model.bytes_for, batches)) <= MEMORY - 32 * MiB


def test_a_restart_confirms_the_saved_plan_and_a_change_measures_again(tmp_path, caplog):
    def steps_for(model, rows=ROWS, **options):
        counter, own = itertools.count(), training(model)
        loader = prepared(plain(rows), lambda b: (next(counter), own(b)), plan_file=tmp_path / "plan.json", **options)
        assert max(fills(model, loader, loader)) <= 1
        return next(counter), loader.plan

    (first, plan), (again, same) = steps_for(Model()), steps_for(Model())
    assert again < 0.7 * first and same.buckets == plan.buckets and same.confirmed and not caplog.records
    assert steps_for(Model(per_sample=300))[1].buckets != plan.buckets  # only running it shows this change
    for change, cause in [({"rows": ROWS[:90]}, "the data"), ({"memory": "50MiB"}, "the memory")]:
        steps_for(Model(), **change)
        assert f"since {cause} changed" in caplog.text
    steps_for(Model(weights=9), memory="50MiB")
    assert "since the model" in caplog.text


def test_a_file_that_is_no_plan_is_left_alone(tmp_path):
    (tmp_path / "notes.json").write_text("{}")
    with pytest.raises(preflight.InputError, match="not a preflight plan"):
        prepared(plain(), training(Model()), plan_file=tmp_path / "notes.json")
    assert (tmp_path / "notes.json").read_text() == "{}"


def test_a_resumed_loader_goes_on_where_it_stopped_though_the_seed_is_new(tmp_path):
    def start(seed):
        torch.manual_seed(seed)
        return prepared(plain(shuffle=True, num_workers=1), training(Model()), plan_file=tmp_path / "plan.json")

    first, second = start(1), start(2)
    batches = iter(first)
    before = [next(batches) for _ in range(3)]
    second.batch_sampler.load_state_dict(first.batch_sampler.state_dict())
    assert ids_of([*before, *second]) == EVERY_ID


class ByLength:
    """A user's own batch sampler, which leaves out long rows."""

    def __iter__(self):
        short = [row["id"] for row in ROWS if len(row["audio"]) < 2 * loops.RATE]
        random.shuffle(short)
        return (short[start : start + 4] for start in range(0, len(short), 4))


def test_the_samplers_choice_of_rows_stays():
    step = training(Model())
    subset = prepared(plain(sampler=data.SubsetRandomSampler(range(20, 70))), step)
    assert ids_of(subset) == list(range(20, 70)) and subset.plan.kept_cuts == len(subset.sampler) == 50
    assert ids_of(prepared(plain(batch_sampler=ByLength()), step)) == sorted(itertools.chain(*ByLength()))
    weights = [0] * 50 + [1] * 50 + [9] * 50
    drawn = np.array(ids_of(prepared(plain(sampler=data.WeightedRandomSampler(weights, 2000)), step)))
    assert len(drawn) == 2000 and drawn.min() >= 50 and 0.87 < (drawn >= 100).mean() < 0.93
    halves = [prepared(plain(sampler=data.DistributedSampler(ROWS, 2, rank)), step) for rank in range(2)]
    assert ids_of([*halves[0], *halves[1]]) == EVERY_ID and len(halves[0]) == len(halves[1])


def test_rows_of_any_layout_are_measured(tmp_path):
    import datasets

    expected = loops.sizes(20)
    paths = [str(tmp_path / f"{number}.wav") for number in range(20)]
    for path, (seconds, _) in zip(paths, expected):
        soundfile.write(path, np.zeros(round(seconds * 8000)), 8000)
    layouts = [
        lambda n, t, u: (torch.zeros(1, round(t * 22_050)), 22_050, sentence(u) if u > 9 else "x" * u, "1-2-3", 7),
        lambda n, t, u: {"mel": np.zeros((80, round(t * 100))), "phonemes": [1] * u, "speaker": torch.tensor([3])},
        lambda n, t, u: {"input_values": [0.0] * round(t * 16_000), "attention_mask": [1] * n + [1], "labels": [1] * u},
        lambda n, t, u: {"audio": {"path": paths[n]}, "sentence": sentence(u)},
        lambda n, t, u: {"duration": t, "text": sentence(u), "feats": "feats.ark:17"},
    ]
    for number, layout in enumerate(layouts):
        rows = [layout(place, *size) for place, size in enumerate(expected)]
        for dataset in [rows, datasets.Dataset.from_list(rows)] if number > 1 else [rows]:
            corpus, _ = scan_rows(plain(dataset), Tokenizer(), None, progress=False)
            assert list(zip(corpus.seconds.round(2), corpus.tokens)) == expected, number


def test_tokens_seconds_and_corpus_replace_what_preflight_would_find():
    step, hidden = training(Model()), list(range(len(ROWS)))
    loader = prepared(
        plain(hidden, collate_fn=lambda numbers: collate([ROWS[number] for number in numbers])),
        step,
        seconds=lambda number: len(ROWS[number]["audio"]) / loops.RATE,
        tokens=lambda number: ROWS[number]["text"],
    )
    manifest = [{"duration": len(row["audio"]) / loops.RATE, "text": row["text"]} for row in ROWS]
    assert loader.plan.buckets == prepared(plain(), step, corpus=manifest).plan.buckets
    for wrong, message in [(manifest[::-1], "do not match"), (manifest[1:], "149 rows and the dataset 150")]:
        with pytest.raises(preflight.InputError, match=message):
            prepared(plain(), step, corpus=wrong)


def test_the_steps_own_tokenizer_counts(bpe_model):
    import sentencepiece

    pieces, own = sentencepiece.SentencePieceProcessor(bpe_model), training(Model())
    plan = prepared(plain(ROWS[:30]), lambda batch: (pieces.encode("a"), own(batch))).plan
    assert plan.corpus.tokens.tolist() == [len(pieces.encode(row["text"])) for row in ROWS[:30]]


def test_a_large_loss_stops_unless_it_was_asked_for_or_accepted():
    step, limits = training(Model()), preflight.Limits(max_cut_seconds=2)
    with pytest.raises(preflight.UnsafeSettings, match="max_loss="):
        prepared(plain(), step, limits=limits)
    short = [row["id"] for row in ROWS if len(row["audio"]) <= 2 * loops.RATE]
    assert ids_of(prepared(plain(), step, limits=limits, max_loss=1)) == short

    def picky(batch):
        assert batch["audio"].shape[1] <= 2 * loops.RATE
        step(batch)

    assert ids_of(prepared(plain(), picky, max_cut_seconds=2)) == short


def test_a_failing_step_is_shown_as_itself_with_its_rows_and_leaves_the_model_as_it_was(caplog):
    model = Model()
    own, before = training(model), copy.deepcopy(model.state_dict())

    def step(batch):
        own(batch)
        if len(batch["ids"]) > 3:
            raise KeyError("no such speaker")

    with pytest.raises(KeyError, match="no such speaker"), caplog.at_level(logging.ERROR):
        prepared(plain(), step)
    assert "'row " in caplog.text and model.state_dict() == before


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


@pytest.mark.parametrize(
    ("loader", "options", "message"),
    [
        (ROWS, {}, r"pass DataLoader\(dataset"),
        (plain(Stream()), {}, "__getitem__ and __len__"),
        (DataLoader(ROWS, batch_size=None), {}, "one row at a time"),
        (plain([]), {}, "has no rows"),
        (plain([1, 2, 3], collate_fn=list), {}, "Pass seconds="),
        (plain(sampler=[0, 0, 0, 1]), {}, "cannot tell how a list chooses rows"),
        (plain(), {"tokens": lambda row: None}, "tokens= returned None"),
        (plain(), {"plan_file": "no/such/folder/plan.json"}, "cannot write here"),
        (plain(), {"memory": "lots"}, "lots"),
    ],
)
def test_what_cannot_be_planned_says_what_to_pass(loader, options, message):
    with pytest.raises(preflight.InputError, match=message):
        prepared(loader, training(Model()), **options)
