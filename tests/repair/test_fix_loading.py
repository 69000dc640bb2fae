"""Fixed cuts, read by lhotse's own dataset from real audio and feature files."""

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner
from fix_manifests import prose, run, text_of, word_times
from lhotse import CutSet, Fbank, FbankConfig, Mfcc, MonoCut, NumpyFilesWriter, Recording, SupervisionSegment, validate
from lhotse.dataset import AudioSamples, K2SpeechRecognitionDataset, OnTheFlyFeatures, PrecomputedFeatures
from lhotse.supervision import AlignmentItem

from preflight.cli import main


def talk(folder, rate, seconds=300):
    soundfile.write(folder / "talk.wav", np.random.default_rng(0).normal(0, 0.1, rate * seconds), rate)
    return Recording.from_file(folder / "talk.wav")


def spoken(recording, name, start, seconds, text=None, timed=False):
    text = text or prose(seconds, name)
    step = seconds / len(text.split())
    rows = word_times(text.split(), start, step, 0.8 * step)["word"]
    alignment = {"word": [AlignmentItem(*row) for row in rows]} if timed else None
    supervision = SupervisionSegment(name, recording.id, 0, seconds, text=text, speaker="x", alignment=alignment)
    return MonoCut(name, start, seconds, 0, [supervision], recording=recording)


def with_features(folder, cuts, extractor):
    with NumpyFilesWriter(folder / "features") as storage:
        return [cut.compute_and_store_features(extractor, storage) for cut in cuts]


def load(cuts, strategy):
    batch = K2SpeechRecognitionDataset(input_strategy=strategy, return_cuts=True)[CutSet.from_cuts(cuts)]
    assert sorted(batch["supervisions"]["text"]) == sorted(map(text_of, cuts))
    assert len(batch["inputs"]) == len(cuts) and batch["inputs"].isfinite().all()
    for cut in cuts:
        validate(cut, read_data=True)


@pytest.mark.parametrize("rate", [8000, 22050])
def test_pieces_hold_exactly_their_parents_audio(tmp_path, rate):
    parent = spoken(talk(tmp_path, rate), "a", 3.0, 61.34, timed=True)
    fixed = run(tmp_path, CutSet.from_cuts([parent]))
    load(fixed.kept, OnTheFlyFeatures(Fbank(FbankConfig(sampling_rate=rate, frame_shift=0.02))))
    joined, whole = np.concatenate([piece.load_audio()[0] for piece in fixed.kept]), parent.load_audio()[0]
    assert len(fixed.kept) == 4 and np.array_equal(joined, whole)


def test_pieces_hold_exactly_their_parents_features(tmp_path):
    [parent] = with_features(tmp_path, [spoken(talk(tmp_path, 16000), "a", 3.004, 61.345, timed=True)], Fbank())
    parent.features.recording_id = parent.recording_id
    fixed = run(tmp_path, CutSet.from_cuts([parent.drop_recording()]))
    load(fixed.kept, PrecomputedFeatures())
    assert np.array_equal(np.concatenate([piece.load_features() for piece in fixed.kept]), parent.load_features())


def test_merged_cuts_with_one_feature_matrix_stay_plain(tmp_path):
    [whole] = with_features(tmp_path, [talk(tmp_path, 16000, 10).to_cut()], Fbank())
    members = [spoken(whole.recording, name, start, 0.6) for name, start in (("a", 1), ("b", 1.7))]
    for member in members:
        member.features = whole.features
    [merged] = run(tmp_path, CutSet.from_cuts(members)).kept
    assert isinstance(merged, MonoCut) and np.array_equal(merged.load_features(), whole.load_features()[100:230])


def test_features_that_lhotse_cannot_join_are_not_merged(tmp_path):
    recording = talk(tmp_path, 16000, 10)
    members = with_features(tmp_path, [spoken(recording, "a", 1, 0.6), spoken(recording, "b", 1.6, 0.6)], Mfcc())
    assert run(tmp_path, CutSet.from_cuts(members)).reasons == {"a": "no_neighbour", "b": "no_neighbour"}


@pytest.mark.parametrize("kind", ["noise", "padding", "joined"])
def test_long_mixes_are_split(tmp_path, kind):
    recording = talk(tmp_path, 16000)
    first = spoken(recording, "a", 100, 30, timed=True)
    mixed = {
        "noise": lambda: first.mix(MonoCut("noise", 200, 30, 0, recording=recording), snr=10),
        "padding": lambda: first.pad(duration=33, direction="both"),
        "joined": lambda: first.append(spoken(recording, "b", 10, 15)),
    }[kind]()
    fixed = run(tmp_path, CutSet.from_cuts([mixed]))
    assert " ".join(fixed.texts) == text_of(mixed) and not fixed.aside
    load(fixed.kept, OnTheFlyFeatures(Fbank()))
    joined = np.concatenate([piece.load_audio()[0] for piece in fixed.kept])
    assert np.allclose(joined, mixed.load_audio()[0], atol=0.01 if kind == "noise" else 0)
    assert all(piece.preflight["parents"] == [mixed.id] for piece in fixed.kept)


def test_the_tamil_case_in_one_command(tmp_path):
    """8 kHz, a feature matrix for each cut, a 162 s cut with 18 words, and cuts over 20 s and under 1 s."""
    recording = talk(tmp_path, 8000)

    def tamil(count):
        return " ".join(["வணக்கம்", "தமிழ்", "மொழி"][number % 3] for number in range(count))

    cuts = [
        spoken(recording, "sent_97", 0, 162.26, tamil(18)),
        spoken(recording, "long", 170, 24.22, tamil(48), timed=True),
        spoken(recording, "short", 200, 0.634, tamil(1)),
        spoken(recording, "next", 200.7, 4.117, tamil(8)),
        spoken(recording, "fine", 210, 16.13, tamil(32)),
    ]
    cuts = with_features(tmp_path, cuts, Fbank(FbankConfig(sampling_rate=8000, num_filters=40)))
    CutSet.from_cuts(cuts).to_file(tmp_path / "train.jsonl.gz")
    arguments = ["fix", str(tmp_path / "train.jsonl.gz"), "-o", str(tmp_path / "out.jsonl.gz")]
    done = CliRunner().invoke(main, [*arguments, "--min-cut-seconds", "1", "--max-cut-seconds", "20"])
    assert done.exit_code == 0 and "sent_97 (18 words in 162.3 s)" in done.output

    kept = list(CutSet.from_file(tmp_path / "out.jsonl.gz"))
    assert [cut.id.split("-")[0] for cut in kept] == ["long", "long", "short", "fine"]
    load(kept, PrecomputedFeatures())
    load(kept, AudioSamples())
    merged = kept[2]
    assert [(s.start, s.duration) for s in merged.supervisions] == [(0, merged.duration)]
    assert np.allclose(merged.load_features(), np.concatenate([c.load_features() for c in cuts[2:4]]), atol=1e-4)
    [aside] = CutSet.from_file(tmp_path / "out.set-aside.jsonl.gz")
    assert (aside.id, aside.preflight["reason"], aside.load_features().shape) == (
        "sent_97",
        "text_too_short",
        (16226, 40),
    )
