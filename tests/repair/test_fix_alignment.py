import itertools
import random
import string

import fix_speech
import numpy as np
import pytest
import soundfile
from fix_formats import Clip, Datasets, Kaldi, Nemo
from fix_manifests import cut, recording, run, text_of
from fix_models import save_model, save_random_model
from lhotse.utils import fastcopy

from preflight import InputError
from preflight.repair import ctc
from preflight.repair.acoustics import AcousticModel
from preflight.repair.aligner import align_letters
from preflight.repair.spelling import Speller

transformers = pytest.importorskip("transformers")
MODEL = "facebook/wav2vec2-base-960h"
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
TINY |= {"conv_dim": (8,) * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
WORDS = "the quick brown fox jumps over the lazy dog " * 7


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("tiny"), **TINY)


@pytest.fixture(scope="module")
def real_model():
    try:
        return transformers.AutoModelForCTC.from_pretrained(MODEL)
    except OSError:
        pytest.skip(f"{MODEL} cannot be downloaded here")


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    if not fix_speech.LIBRARY:
        pytest.skip("espeak-ng is not installed")
    return fix_speech.spoken_cut(tmp_path_factory.mktemp("speech"), "talk", 36, seed=3, sampling_rate=8000)


_HEARD = {}


@pytest.fixture
def listens_once(monkeypatch, real_model):
    """The real model, whose output for a window is remembered, since only the text differs between these tests."""
    window = AcousticModel._window

    def remembered(self, samples, ids):
        key = self._name, samples.tobytes()
        if key not in _HEARD:
            _HEARD[key] = window(self, samples, list(range(self._model.config.vocab_size)))
        return _HEARD[key][:, [0, *[number + 1 for number in ids]]]

    monkeypatch.setattr(AcousticModel, "_window", remembered)


def with_text(spoken, text):
    return fastcopy(spoken, supervisions=[fastcopy(spoken.supervisions[0], text=text)]).to_dict()


def test_words_land_in_the_piece_that_holds_their_audio(tmp_path, speech, listens_once):
    spoken, times = speech
    fixed = run(tmp_path, [spoken.to_dict()], max_cut_seconds=6, align=MODEL)
    placed, clipped = fix_speech.placement(fixed.kept, times, {piece.id for piece in fixed.kept})
    assert placed.all() and clipped.max() < 0.1
    assert " ".join(fixed.texts) == text_of(spoken)
    assert fixed.result.split_by == {"alignment": 1}


@pytest.mark.parametrize("kind", ["another text", "first half only", "second half wrong", "halves swapped"])
def test_a_wrong_transcript_is_set_aside(tmp_path, speech, listens_once, kind):
    words = text_of(speech[0]).split()
    rng, half = random.Random(99), len(words) // 2
    other = " ".join(fix_speech.sentence(rng) for _ in range(20)).split()[: len(words)]
    wrong = {
        "another text": other,
        "first half only": words[:half],
        "second half wrong": words[:half] + other[:half],
        "halves swapped": words[half:] + words[:half],
    }[kind]
    fixed = run(tmp_path, [with_text(speech[0], " ".join(wrong))], align=MODEL)
    assert not fixed.kept and list(fixed.reasons.values()) == ["poor_alignment"]


def test_speech_that_the_text_lacks_is_set_aside_and_the_rest_kept(tmp_path, speech, listens_once):
    spoken, times = speech
    words = text_of(spoken).split()
    fixed = run(tmp_path, [with_text(spoken, " ".join(words[:40] + words[52:]))], max_cut_seconds=8, align=MODEL)
    [aside] = fixed.aside
    assert aside.start <= times[41][0] and times[50][1] <= aside.end and aside.duration < 10


def test_a_model_laid_out_like_the_default_aligns_another_script(tmp_path, speech, real_model):
    """Lower case, a blank beside the padding token, no word separator, and text that must be romanized."""
    import torch

    pytest.importorskip("uroman")
    known = transformers.AutoTokenizer.from_pretrained(MODEL).get_vocab()
    tokens = ["<blank>", "<pad>", "</s>", "<unk>", *string.ascii_lowercase, "'"]
    rows = [known["<pad>"], known["<s>"], known["</s>"], known["<unk>"], *[known[t.upper()] for t in tokens[4:]]]
    model = transformers.AutoModelForCTC.from_pretrained(MODEL)
    model.lm_head.weight, model.lm_head.bias = (torch.nn.Parameter(p[rows]) for p in model.lm_head.parameters())
    model.config.vocab_size = len(tokens)
    folder = save_model(tmp_path / "model", model, tokens)

    spoken, times = speech
    cyrillic = text_of(spoken).lower().translate(str.maketrans("abdfgiklmnoprstuvz", "абдфгиклмнопрстувз"))
    fixed = run(tmp_path, [with_text(spoken, cyrillic)], max_cut_seconds=10, align=folder)
    assert fix_speech.placement(fixed.kept, times, {piece.id for piece in fixed.kept})[0].all()


@pytest.mark.parametrize("form", [Nemo(), Kaldi(), Datasets()], ids=lambda form: type(form).__name__)
def test_other_formats_are_aligned_too(tmp_path, speech, listens_once, form):
    """The clip starts 3 s into its file."""
    spoken, times = speech
    samples, rate = soundfile.read(spoken.recording.sources[0].source, dtype="int16")
    soundfile.write(tmp_path / "talk.wav", np.concatenate([np.zeros(3 * rate, np.int16), samples]), rate)
    source = form.write(tmp_path, [Clip("s1-a", 3.0, round(spoken.duration - 0.005, 2), text_of(spoken))])
    pieces = form.read(form.fix(source, tmp_path, "fixed", max_cut_seconds=10, align=MODEL)[1])
    owners = [piece for piece in pieces for _ in piece.text.split()]
    assert " ".join(piece.text for piece in pieces) == text_of(spoken) and len(pieces) > 3
    assert all(0 <= 3 + (start + end) / 2 - one.start <= one.seconds for one, (start, end) in zip(owners, times))


@pytest.mark.parametrize(
    "name, licence, is_named",
    [(True, None, True), ("some/model", "cc-by-nc-sa-4.0", True), ("some/model", "apache-2.0", False)],
)
def test_a_licence_that_forbids_commercial_use_is_named_before_the_download(
    tmp_path, monkeypatch, caplog, name, licence, is_named
):
    from huggingface_hub import ModelCard

    def download(*arguments, **options):
        raise OSError(f"said so far: {'CC-BY-NC' in caplog.text}")

    monkeypatch.setattr(ModelCard, "load", lambda _: ModelCard(f"---\nlicense: {licence}\n---\n"))
    monkeypatch.setattr(transformers.AutoFeatureExtractor, "from_pretrained", download)
    with pytest.raises(InputError, match=f"said so far: {is_named}"):
        run(tmp_path, [noise_cut(tmp_path)], align=name)


def test_spelling():
    pytest.importorskip("uroman")
    speller = Speller({letter: ord(letter) for letter in string.ascii_lowercase + "'"})
    spelled = ["".join(map(chr, speller.spell(word))) for word in ("Don’t", "café", "தமிழ்", "好", "1987", "B2B")]
    assert spelled == ["don't", "cafe", "tamil", "hao", "", ""]


def test_only_long_cuts_without_times_are_aligned(tmp_path):
    fixed = run(tmp_path, [cut("fine", 0, 10), cut("timed", 20, 30, timed=True)], align=str(tmp_path / "no-model"))
    assert len(fixed.kept) == 3


def noise_cut(folder, source=None, **changes):
    soundfile.write(folder / "noise.wav", np.random.default_rng(0).normal(0, 0.1, 16000 * 25), 16000)
    sources = [{"type": "file", "channels": [0], "source": str(folder / "noise.wav"), **(source or {})}]
    return cut("a", 0, 25, WORDS, fields={"recording": {**recording(seconds=25), "sources": sources, **changes}})


def test_no_command_in_a_manifest_is_run(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = {"type": "command", "channels": [0], "source": "touch ran"}
    room = {"name": "ReverbWithImpulseResponse", "kwargs": {"rir": {**recording("room", 1), "sources": [command]}}}
    (tmp_path / "x; touch ran; .sph").write_bytes(b"NIST_1A")
    items = [
        noise_cut(tmp_path, command),
        noise_cut(tmp_path, {"type": "url", "source": "pipe:touch ran"}),
        noise_cut(tmp_path, {"source": "pipe:touch ran; x.tar/a.wav"}),
        noise_cut(tmp_path, {"source": "x; touch ran; .sph"}),
        noise_cut(tmp_path, transforms=[room]),
        noise_cut(tmp_path, {"source": "missing.wav"}),
    ]
    fixed = run(tmp_path, items, align=tiny_model)
    assert [piece.preflight["reason"] for piece in fixed.aside] == ["audio_unreadable"] * len(items)
    assert not (tmp_path / "ran").exists()


def test_a_model_that_is_not_there_is_a_clear_error(tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="cannot load it as a CTC model"):
        run(tmp_path, [noise_cut(tmp_path)], align=str(tmp_path / "empty"))
    with pytest.raises(InputError, match="There is no cuda:99"):
        run(tmp_path, [noise_cut(tmp_path)], align=True, device="cuda:99")
    assert not list(tmp_path.glob("fixed*"))


def test_frames_of_all_windows_tile_the_audio(tiny_model):
    model = AcousticModel(tiny_model, "cpu")
    asked = []

    def read(start, end, rate):
        asked.append(end - start)
        return np.ones(round((end - start) * rate), np.float32)

    times, scores = model.scores(read, 5.0, 130.0, [6, 7], progress=False)
    assert max(asked) <= 23 and scores.shape == (len(times), 3)
    assert times[0] < 5.03 and times[-1] > 129.97 and 0 < np.diff(times).min() <= np.diff(times).max() < 0.045


@pytest.mark.parametrize("seed", range(20))
def test_the_path_is_the_best_of_all(seed):
    rng = np.random.default_rng(seed)
    labels, scores = rng.integers(1, 3, 3), -rng.random((7, 3)).astype(np.float32)
    columns, can_skip = np.zeros(7, int), np.zeros(7, bool)
    columns[1::2], can_skip[3::2] = labels, labels[1:] != labels[:-1]

    def spells(frames):
        return [label for label, _ in itertools.groupby(frames) if label] == list(labels)

    best = max(scores[range(7), frames].sum() for frames in itertools.product(range(3), repeat=7) if spells(frames))
    frames = columns[ctc.best_path(scores, columns, can_skip)]
    assert spells(frames) and scores[range(7), frames].sum() == pytest.approx(best)


def test_the_band_follows_a_text_many_times_its_width():
    rng = np.random.default_rng(0)
    letters = rng.integers(1, 27, 10_000)
    frames = np.cumsum(rng.integers(2, 6, len(letters)))
    scores = np.full((frames[-1] + 5, 27), -8, np.float16)
    scores[:, 0] = 0
    scores[frames, 0], scores[frames, letters] = -8, 0
    times = np.arange(len(scores)) * 0.02
    alignment = align_letters([tuple(word) for word in letters.reshape(-1, 5)], list(range(1, 27)), times, scores)
    assert alignment.heard.all() and np.allclose(alignment.starts + 0.01, times[frames])
