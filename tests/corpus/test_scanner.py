import gzip
import itertools
import json
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from builders import cut_dict, cut_set, heavy_tailed, sentence, spoken, write
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from lhotse import CutSet, Features, MonoCut, MultiCut, Recording, SupervisionSegment
from lhotse.audio import AudioSource
from lhotse.cut import MixedCut, MixTrack, PaddingCut

import preflight
from preflight.corpus import scanner, workers
from preflight.corpus.cutsets import transcript
from preflight.corpus.summary import summarize


def assert_as_lhotse(corpus, cuts):
    cuts = list(cuts)
    assert list(corpus.ids) == [cut.id for cut in cuts]
    assert corpus.seconds.tolist() == [cut.duration for cut in cuts]
    assert corpus.frames.tolist() == [-1 if cut.num_frames is None else cut.num_frames for cut in cuts]
    assert corpus.sampling_rates.tolist() == [cut.sampling_rate for cut in cuts]
    assert corpus.tokens.tolist() == [len(transcript(cut)) for cut in cuts]
    assert corpus.words.tolist() == [len(transcript(cut).split()) for cut in cuts]


def assert_same(first, second):
    assert list(first.ids) == list(second.ids)
    for name in ("seconds", "tokens", "repeats", "words", "flags", "frames", "duplicate_rows"):
        np.testing.assert_array_equal(getattr(first, name), getattr(second, name))


def kinds(corpus):
    return {finding.kind: list(finding.ids) for finding in corpus.findings}


def test_every_real_manifest_equals_lhotse(shared):
    data = shared / "data"
    paths = [*data.glob("earnings21*"), *data.glob("lhotse-fixtures/*/*.json"), *data.glob("*/lsmix/cuts.*")]
    assert len(paths) == 12
    for path in paths:
        assert_as_lhotse(preflight.scan(path), CutSet.from_file(path))
    assert len(preflight.scan(data / "lhotse-fixtures/lsmix")) == 2


@st.composite
def any_cut(draw, depth=0, shared=None):
    name = f"c{draw(st.integers(0, 10**9))}"
    seconds = draw(st.floats(0.001, 500) | st.integers(1, 10**5).map(lambda n: n / 200))
    rate, shift = draw(st.sampled_from([8000, 16000, 22050, 44100])), draw(st.sampled_from([0.01, 0.0125, 0.02]))
    has_features = draw(st.booleans())
    # Before 1.33, lhotse read a mix's rate from its first track, so its tracks had to agree and hold some audio.
    is_old = not hasattr(MixTrack, "mute")
    rate, shift, has_features = shared or (48000 if is_old and not has_features else rate, shift, has_features)
    kind = draw(st.sampled_from(["mono", "multi", "padding", "mixed"][: 4 if depth < 2 else 3]))
    if kind == "padding":
        sizes = {"num_frames": draw(st.integers(1, 999)), "num_features": 80, "frame_shift": shift}
        return PaddingCut(name, seconds, rate, -23.0, **(sizes if has_features else {"num_samples": 5}))
    if kind == "mixed":
        tracks = [
            MixTrack(
                draw(any_cut(depth + 1, (rate, shift, has_features) if is_old else None)), offset=draw(st.floats(0, 30))
            )
            for _ in range(draw(st.integers(1, 3)))
        ]
        assume(not is_old or any(not isinstance(track.cut, PaddingCut) for track in tracks))
        for track in () if is_old else tracks:
            track.mute = draw(st.booleans())
        return MixedCut(name, tracks)
    texts = draw(st.lists(st.none() | st.text("ab é語 ", max_size=12), max_size=3))
    supervisions = [SupervisionSegment("s", "r", 0, seconds, text=text) for text in texts]
    features = Features("fbank", 77, 80, shift, rate, 0, 600, "numpy_files", "f", "k") if has_features else None
    recording = Recording("r", [AudioSource("file", [0, 1], "a.wav")], 48000, 48000 * 600, 600)
    make, channel = (MonoCut, 0) if kind == "mono" else (MultiCut, [0, 1])
    return make(name, 0, seconds, channel, supervisions, features, recording)


@settings(max_examples=120)
@given(st.lists(any_cut(), min_size=1, max_size=4), st.sampled_from(["jsonl", "jsonl.gz", "json", "json.gz", "yaml"]))
def test_all_cut_types_equal_lhotse(tmp_path_factory, cuts, suffix):
    path = tmp_path_factory.mktemp("any") / f"cuts.{suffix}"
    CutSet.from_cuts(cuts).to_file(path)
    from_file, from_objects = preflight.scan(path), preflight.scan(CutSet.from_cuts(cuts))
    assert_as_lhotse(from_file, cuts)
    assert_same(from_file, from_objects)


def test_frames_round_as_lhotse_rounds(tmp_path):
    old = cut_dict("old", 2.0)
    old["features"] |= {"duration": 10.0, "num_frames": 500}
    del old["features"]["frame_shift"]
    cuts = [cut_dict("half", 1.005), cut_dict("odd-hop", 100.0, rate=22050), old]
    assert preflight.scan(write(tmp_path / "c.jsonl", cuts)).frames.tolist() == [101, 10023, 100]


def test_findings_name_their_cuts(tmp_path):
    cuts = spoken([5.0] * 50)
    outside, unsupervised, twice = (cut_dict(name, 5.0, sentence(70)) for name in ("outside", "none", "twice"))
    outside["supervisions"][0]["duration"] = 5.01
    unsupervised["supervisions"] = []
    twice["supervisions"] *= 2
    narrow = cut_dict("narrow", 5.0, sentence(70))
    narrow["features"]["num_features"] = 40
    cuts += [outside, unsupervised, twice, narrow, cut_dict("8k", 5.0, sentence(70), rate=8000), cuts[3]]
    cuts += [cut_dict("slow", 55.6, "Yes."), cut_dict("fast", 0.2, sentence(50)), cut_dict("mute", 5.0)]
    cuts += [cut_dict(name, seconds, "a") for name, seconds in [("zero", 0), ("minus", -1), ("nan", float("nan"))]]
    corpus = preflight.scan(write(tmp_path / "c.jsonl", cuts))
    assert kinds(corpus) == {
        "invalid_duration": ["zero", "minus", "nan"],
        "text_too_short": ["slow"],
        "text_too_long": ["fast"],
        "supervision_outside_cut": ["outside"],
        "no_supervision": ["none"],
        "several_supervisions": ["twice"],
        "no_text": ["mute"],
        "duplicate_id": ["cut-3"],
        "mixed_sampling_rates": ["8k"],
        "mixed_feature_sizes": ["narrow"],
    }
    assert [finding.seconds for finding in corpus.findings if finding.kind == "text_too_short"] == [55.6]
    assert corpus.total_seconds == pytest.approx(57 * 5 + 55.8)


@pytest.mark.parametrize("tokenizer", [None, str.split])
@pytest.mark.parametrize("seconds", [1.0, 5.0, 10.0])
def test_short_words_and_commands_are_not_accused(seconds, tokenizer):
    phrases = ["no", "go", "yes", "stop", "开灯", "turn on the lights in the kitchen"][: 6 if seconds > 1 else 5]
    commands = [{"duration": seconds, "text": phrase} for phrase in phrases]
    speech = [{"duration": 6.0, "text": sentence(80, row)} for row in range(2000)]
    broken = [{"id": "long", "duration": 60.0, "text": "no"}]
    for sources in (
        commands,
        commands * 300,
        [commands * 5, speech],
        [commands * 300, speech[:9]],
        commands * 99 + speech,
    ):
        assert kinds(preflight.scan(sources, tokenizer=tokenizer)) == {}
    assert kinds(preflight.scan([commands * 300, broken], tokenizer=tokenizer)) == {"text_too_short": ["long"]}


def test_few_cuts_of_real_corpora_are_accused(shared):
    for name, slow, fast in [("earnings21_cuts.jsonl.gz", 14, 19), ("nemo/egyptian_arabic.json.gz", 23, 0)]:
        found = kinds(preflight.scan(shared / "data" / name))
        assert [len(found.get(kind, ())) for kind in ("text_too_short", "text_too_long")] == [slow, fast]


def test_a_corpus_without_text_has_no_findings(tmp_path):
    assert preflight.scan(write(tmp_path / "c.jsonl", [cut_dict(str(n), 10.0) for n in range(9)])).findings == ()


def test_sentencepiece_counts_equal_the_library(tmp_path, bpe_model):
    import sentencepiece

    processor = sentencepiece.SentencePieceProcessor(model_file=bpe_model)
    generator = random.Random(0)
    texts = [sentence(80, n) for n in range(40)] + ["THE QUICK FOX", "the the  the", " a\tb ", "", "語語 x"]
    texts += ["".join(generator.choices("ab the\u00a0\u3000É\t", k=20)) for _ in range(200)]
    cuts = [cut_dict(str(row), 5.0, text) for row, text in enumerate(texts)]
    corpus = preflight.scan(write(tmp_path / "c.jsonl", cuts), tokenizer=bpe_model)
    pieces = processor.encode(texts)
    assert corpus.tokens.tolist() == [len(row) for row in pieces]
    assert corpus.repeats.tolist() == [sum(a == b for a, b in zip(row, row[1:])) for row in pieces]
    assert "40" in kinds(corpus)["unknown_pieces"] and "0" not in kinds(corpus)["unknown_pieces"]
    assert corpus.token_unit.fingerprint == preflight.scan(cut_set(cuts), tokenizer=processor).token_unit.fingerprint


def test_summary_equals_numpy(tmp_path):
    durations = heavy_tailed(3000)
    summary = summarize(preflight.scan(write(tmp_path / "c.jsonl", spoken(durations))))
    assert summary.seconds.percentiles["99"] == pytest.approx(np.percentile(durations, 99))
    assert summary.frames.max == round(durations.max() * 100)
    assert summary.longest[0].id == f"cut-{durations.argmax()}"
    assert summary.shortest[0].id == f"cut-{durations.argmin()}"
    assert sum(row.cuts for row in summary.histogram) == 3000
    assert summary.sampling_rates == {16000: 3000}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Several blocks, with a duplicate id in the first and the last."""
    cuts = spoken(heavy_tailed(16_000))
    cuts[-1] = cuts[0]
    folder = tmp_path_factory.mktemp("large")
    for number in range(10):
        write(folder / f"cuts.{number:06}.jsonl.gz", cuts[number * 1600 : (number + 1) * 1600])
    return write(folder / "all.jsonl", cuts)


def test_shards_workers_and_executors_give_the_same_corpus(large, monkeypatch):
    whole = preflight.scan(large)
    assert kinds(whole) == {"duplicate_id": ["cut-0"]}
    assert_same(whole, pickle.loads(pickle.dumps(whole)))
    with ThreadPoolExecutor(3) as executor:
        assert_same(whole, preflight.scan(large, executor=executor))
        assert_same(whole, preflight.scan(large.parent, executor=executor))
    for threshold in (0, 1 << 40):
        monkeypatch.setattr(scanner, "PARALLEL_BYTES", threshold)
        assert_same(whole, preflight.scan(large))
        assert_same(whole, preflight.scan(sorted(large.parent.glob("cuts.*"))))


def test_duplicates_are_found_across_processes_that_hash_differently(large):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as executor:
        corpus = preflight.scan([large, cut_set(spoken([5.0] * 2))], executor=executor)
    assert corpus.duplicate_rows.tolist() == [15_999, 16_000, 16_001]


def _killed_at(number):
    def count(text):
        if multiprocessing.parent_process() and next(calls) == number:
            threading.Timer(0.002, os.kill, (os.getpid(), signal.SIGKILL)).start()
        return text.split()

    calls = itertools.count()
    return count


@pytest.mark.skipif(workers._local_cores() < 2, reason="needs two cores, on Linux")
@pytest.mark.parametrize("number", [0, 1500, 2200, 2300])
def test_a_killed_worker_ends_the_scan_with_an_error(large, number):
    with pytest.raises(preflight.PreflightError, match="process died"):
        preflight.scan([large] * 3, tokenizer=_killed_at(number))


def test_ids_spill_to_disk(large, monkeypatch):
    monkeypatch.setattr("preflight.corpus.ids.IN_MEMORY_BYTES", 1000)
    assert preflight.scan(large).ids.take([15_998, 2, 9000]) == ["cut-15998", "cut-2", "cut-9000"]


def test_a_lazy_cutset_is_seen_through_its_filters_and_maps(large):
    longest = 9.0
    cuts = CutSet.from_file(large).filter(lambda cut: cut.duration <= longest).modify_ids(lambda name: f"x-{name}")
    assert_same(preflight.scan(cuts), preflight.scan(cuts.to_eager()))


def test_scanning_does_not_advance_a_lazy_shuffle(tmp_path):
    path = write(tmp_path / "c.jsonl", spoken([1.0] * 30))
    scanned, fresh = (CutSet.from_file(path).shuffle(random.Random(1)) for _ in range(2))
    assert list(preflight.scan(scanned).ids) == [cut.id for cut in scanned] == [cut.id for cut in fresh]


def test_an_endless_cutset_is_refused(large):
    with pytest.raises(preflight.InputError, match="repeats for ever"):
        preflight.scan(CutSet.from_file(large).repeat().filter(bool))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_stdin_loses_no_cut(large, pack):
    command = [sys.executable, "-m", "preflight", "scan", "-", "--json"]
    result = subprocess.run(command, input=pack(large.read_bytes()), capture_output=True, check=True)
    assert json.loads(result.stdout)["corpus"]["cuts"] == 16_000


def test_take_keeps_rows_and_ids(large):
    corpus = preflight.scan(large)
    long = corpus.take(corpus.seconds > 30)
    assert list(long.ids) == corpus.ids.take(np.flatnonzero(corpus.seconds > 30))
    assert long.seconds.min() > 30
