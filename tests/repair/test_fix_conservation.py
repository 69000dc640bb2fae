"""Whatever the manifest and the limits: every word and second is in exactly one place."""

import random
from collections import Counter

import pytest
from fix_manifests import cut, run, supervision, text_of
from hypothesis import given, settings
from hypothesis import strategies as st


def random_manifest(rng):
    """Cuts that never overlap, and the true time of each word. No two words are alike."""
    items, truth, clock = [], {}, 0.0
    for number in range(rng.randint(1, 10)):
        clock = round(clock + rng.choice([0, 0, 0.1, 3]), 3)
        parts, elapsed = [], rng.choice([0, 0, 0, 0.2, 12])
        for _ in range(rng.choice([0, 1, 1, 1, 1, 2, 5])):
            start, words, rows, timed_share = elapsed, [], [], rng.choice([0, 0.6, 1, 1])
            for _ in range(rng.choice([1, 1, 2, 10, 60, 250])):
                word, length = f"w{len(truth)}", round(rng.uniform(0.1, 0.5), 3)
                truth[word] = clock + elapsed + length / 2
                words.append(word + rng.choice(["", "", "", ",", "."]))
                if rng.random() < timed_share:
                    rows.append([word.upper(), round(clock + elapsed, 3), length])
                elapsed = round(elapsed + length + rng.choices([0, 0.05, 0.6, 25], [60, 30, 10, 0.2])[0], 3)
            fields = {"speaker": rng.choice("aaab"), "alignment": {"word": rows} if rows else None}
            parts.append(supervision(f"s{len(truth)}", start, round(elapsed - start, 3), " ".join(words), **fields))
            elapsed = round(elapsed + rng.choice([0, 0, 0, 0.5, 40]), 3)
        seconds = elapsed if parts else round(rng.choice([0.3, 7, 90]) * rng.uniform(0.5, 1.5), 3)
        items.append(cut(f"c{number}", clock, seconds, supervisions=parts))
        clock += seconds
    rng.shuffle(items)
    return items, truth


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 2**32),
    shortest=st.sampled_from([0, 0.5, 1, 3]),
    longest=st.sampled_from([4, 10, 20, 45.5]),
    tokens=st.sampled_from([None, 40, 200]),
)
def test_words_and_seconds_are_conserved(tmp_path_factory, seed, shortest, longest, tokens):
    items, truth = random_manifest(random.Random(seed))
    limits = {"min_cut_seconds": shortest, "max_cut_seconds": longest, "max_cut_tokens": tokens}
    fixed = run(tmp_path_factory.mktemp("fix"), items, **limits)

    everything = sorted(fixed.kept + fixed.aside, key=lambda piece: piece.start)
    in_order = sorted(items, key=lambda item: item["start"])
    words = [word for item in in_order for part in item["supervisions"] for word in part["text"].split()]
    assert [word for piece in everything for word in text_of(piece).split()] == words
    assert fixed.result.read.words == len(words)
    for piece in everything:
        assert all(piece.start <= truth[word.strip(".,")] <= piece.end for word in text_of(piece).split())

    seconds = sum(item["duration"] for item in items) + fixed.result.gap_seconds
    assert sum(piece.duration for piece in everything) == pytest.approx(seconds, abs=1e-5)
    assert all(first.end <= second.start + 1e-4 for first, second in zip(everything, everything[1:]))

    assert all(shortest <= c.duration <= longest and len(text_of(c)) <= (tokens or 1e9) for c in fixed.kept)
    assert max(Counter(piece.id for piece in everything).values()) == 1
    assert all(piece.preflight["reason"] for piece in fixed.aside)
    untouched = [piece.id for piece in fixed.kept if not piece.custom]
    assert untouched == [item["id"] for item in items if item["id"] in untouched]
