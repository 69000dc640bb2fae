"""A cut's flags say what lhotse itself does with it."""

import random
import subprocess
import sys

import numpy as np
import pytest
from builders import cut_dict, cut_set, sentence, spoken, write
from lhotse import AudioSource, CutSet, MonoCut, MultiCut, Recording, SupervisionSegment, compute_num_frames, validate
from lhotse.audio.utils import get_audio_duration_mismatch_tolerance
from lhotse.dataset import PrecomputedFeatures
from lhotse.dataset.speech_recognition import validate_for_asr
from lhotse.features import Features, NumpyFilesWriter
from soundfile import write as write_audio

import preflight
from preflight.corpus.faults import Flag, faults_of


def fails(function, *arguments):
    try:
        function(*arguments)
    except Exception:
        return True
    return False


def flags_of(cuts, tmp_path):
    """The same from a file, from objects, and from each live cut."""
    CutSet.from_cuts(cuts).to_file(tmp_path / "cuts.jsonl")
    flags = preflight.scan(tmp_path / "cuts.jsonl").flags.tolist()
    assert flags == preflight.scan(CutSet.from_cuts(cuts)).flags.tolist() == list(map(faults_of, cuts))
    return flags


def test_flags_agree_with_lhotses_loading_and_validation(tmp_path):
    writer, generator = NumpyFilesWriter(tmp_path), random.Random(0)
    key = writer.write("matrix", np.zeros((300, 4), np.float32))
    features = Features("fbank", 300, 4, 0.01, 16000, 1.0, 3.0, writer.name, writer.storage_path, key, "r", 0)
    cuts = []
    for row in range(400):
        start = generator.choice([1.0, 0.9995, 0.99, 2.0, 2.003, 2.006])
        seconds = round(4 - start + generator.choice([-1, 0, 0.004, 0.008, 0.012, 0.017, 0.03]), 4)
        offset, less = generator.choices([0, 0, 0, 0.001, 0.004, 0.006, -0.001, -0.003, 0.3], k=2)
        supervision = SupervisionSegment("s", "r", offset, round(seconds - less, 4), text="a")
        cuts.append(MonoCut(str(row), start, seconds, 0, [supervision], features))
    flags = flags_of(cuts, tmp_path)
    for cut, found in zip(cuts, flags):
        batch = CutSet.from_cuts([cut])
        assert bool(found & Flag.PAST_SOURCE) == fails(PrecomputedFeatures(), batch), cut
        assert bool(found & Flag.STICKS_OUT) == fails(validate_for_asr, batch), cut
        frames = PrecomputedFeatures().supervision_intervals(batch)["num_frames"].item()
        assert bool(found & Flag.SHORT_SUPERVISION) == (frames < cut.num_frames and not found & Flag.STICKS_OUT), cut
    assert {0, Flag.PAST_SOURCE, Flag.STICKS_OUT, Flag.SHORT_SUPERVISION} <= set(flags)


def test_a_cut_past_its_audio_is_flagged_where_loading_fails_also_in_a_mix(tmp_path):
    write_audio(tmp_path / "r.wav", np.zeros(32_000), 16_000)
    recording = Recording.from_file(tmp_path / "r.wav")
    spans = [(0, 2), (0, 2.4), (0, 2.6), (1, 1.45), (1, 1.55), (2, 0.1), (3, 1)]
    cuts = [MonoCut(str(row), *span, 0, recording=recording) for row, span in enumerate(spans)]
    cuts += [cuts[0].mix(cut, snr=10) for cut in cuts[1:3]]
    expected = [fails(cut.load_audio) for cut in cuts]
    assert [bool(found & Flag.PAST_SOURCE) for found in flags_of(cuts, tmp_path)] == expected
    assert 5 <= expected.count(True) < len(cuts)


def test_a_cut_is_inconsistent_where_lhotse_refuses_to_validate_it(tmp_path):
    generator = random.Random(0)

    def usually(right, *others):
        return right if generator.random() < 0.9 else generator.choice(others)

    def made_up(row):
        seconds, channel = generator.choice([2.0, 2.005, 2.0049, 3.333]), generator.choice([0, 1])
        frames = compute_num_frames(seconds, 0.01, 16000) + usually(0, -1, 1)
        stored = "numpy_files", "folder", "key", usually("r", "other", None), usually(channel, 2, [channel], None)
        features = Features("fbank", frames, 4, 0.01, 16000, 0.0, seconds, *stored)
        source = AudioSource("file", usually([0, 1], [channel], [2]), "r.wav")
        recording = Recording("r", [source], 16000, round(seconds * 16000) + usually(0, 20, 16000), seconds)
        supervisions = [
            SupervisionSegment(str(number), usually("r", "other"), 0, seconds, usually(channel, 2, [channel]), "a")
            for number in range(usually(1, 0, 2))
        ]
        sources = generator.choice([(features, None), (None, recording), (features, recording)])
        if sources[0] is None and generator.random() < 0.3:
            return MultiCut(str(row), 0, seconds, [0, 1], supervisions, *sources)
        return MonoCut(str(row), 0, seconds, channel, supervisions, *sources)

    cuts = [made_up(row) for row in range(600)]
    cuts += [cut.pad(duration=5.0) for cut in cuts[:100]]
    expected = [fails(validate, cut) for cut in cuts]
    assert [bool(found & Flag.INCONSISTENT) for found in flags_of(cuts, tmp_path)] == expected
    assert list(map(preflight.is_inconsistent, cuts)) == expected and 100 < sum(expected) < 400


def test_a_scan_knows_lhotses_tolerance_without_importing_it():
    code = "import preflight.corpus.lhotse_internals as known; print(known.audio_tolerance_seconds())"
    assert float(subprocess.check_output([sys.executable, "-c", code])) == get_audio_duration_mismatch_tolerance()


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ([" a"], 0),
        ([""], Flag.NO_TEXT),
        ([" \t"], Flag.NO_TEXT),
        ([None], Flag.NO_TEXT | Flag.NULL_TEXT),
        (["a", None], Flag.SEVERAL_SUPERVISIONS | Flag.NULL_TEXT),
        ([], Flag.NO_SUPERVISION),
    ],
)
def test_missing_text_is_told_from_empty_text(tmp_path, texts, expected):
    supervisions = [SupervisionSegment("s", "r", 0, 2.0, text=text) for text in texts]
    assert flags_of([MonoCut("a", 0, 2.0, 0, supervisions)], tmp_path) == [expected]


def test_only_data_for_recognition_counts_as_transcribed():
    speech, tags = spoken([5.0] * 9), [cut_dict(f"tag-{row}", 10.0) for row in range(20)]
    meetings = [cut | {"supervisions": cut["supervisions"] * 3} for cut in speech]
    corpora = speech, [*speech, *tags, meetings[0]], tags, [*meetings, speech[0]]
    assert [preflight.scan(cut_set(cuts)).is_transcribed for cuts in corpora] == [True, True, False, False]
    assert preflight.scan([{"duration": 1.0, "labels": [3]}]).is_transcribed


def test_the_largest_label_is_known_where_tokens_are_ids(tmp_path, bpe_model):
    import sentencepiece

    texts = [sentence(30), "", sentence(9, 5)]
    path = write(tmp_path / "c.jsonl", [cut_dict(str(row), 2.0, text) for row, text in enumerate(texts)])
    pieces = sentencepiece.SentencePieceProcessor(model_file=bpe_model).encode(texts)
    assert preflight.scan(path, tokenizer=bpe_model).largest_label.tolist() == [max(row, default=-1) for row in pieces]
    assert preflight.scan(path, tokenizer=lambda text: [len(text)] * bool(text)).largest_label.tolist() == [30, -1, 9]
    for tokenizer in (None, str.split):
        assert preflight.scan(path, tokenizer=tokenizer).largest_label.tolist() == [-1] * 3
    labelled = [{"duration": 1.0, "labels": [4, 900, -100]}]
    assert preflight.scan([path, labelled, path]).largest_label.tolist() == [-1] * 3 + [900] + [-1] * 3


def test_a_corpus_says_what_its_manifests_state(tmp_path):
    cuts = [cut_dict("a", 2.0), cut_dict("b", 2.0, rate=8000), cut_dict("c", 2.0, features=False)]
    cuts[1]["features"] |= {"frame_shift": 0.02, "num_features": 128}
    corpus = preflight.scan(write(tmp_path / "c.jsonl", cuts))
    assert corpus.count_by(lambda features: features.frame_shift) == {0.01: 1, 0.02: 1}
    assert corpus.count_by(lambda features: features.sampling_rate) == {16000: 1, 8000: 1}
