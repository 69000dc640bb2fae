"""Synthetic speech whose word times are known, from espeak-ng's own library."""

import ctypes
import ctypes.util
import random
import re
from bisect import bisect_right
from functools import cache

import numpy as np
import soundfile
from lhotse import Recording, SupervisionSegment

LIBRARY = ctypes.util.find_library("espeak-ng")
_WORD_EVENT, _PHONEME_EVENT = 1, 7

_WHO = (
    "the old farmer|my younger sister|a tired doctor|every student|the captain|our neighbour|a stranger from the north|"
    "the village teacher|his brother|nobody|the queen|a little girl|the engineer|her father|a travelling musician"
)
_DID = (
    "carried|painted|remembered|discovered|bought|described|repaired|followed|counted|borrowed|forgot|examined|"
    "photographed|wanted|never noticed|finally opened|quietly returned"
)
_WHAT = (
    "a basket of apples|the wooden bridge|several heavy books|the yellow window|an empty bottle|three silver coins|"
    "the morning newspaper|a broken machine|the garden gate|some fresh bread|a letter about the war|the mountain road|"
    "a beautiful picture|the kitchen table|42 sheep|a map from 1987"
)
_WHEN = (
    "before breakfast|during the winter|near the river|without any help|after the storm|behind the station|"
    "on a cold evening|while the children slept|because it was raining|at the end of the summer|with great care"
)


class _Event(ctypes.Structure):
    _fields_ = [
        *[(name, ctypes.c_int) for name in ("type", "message", "text_position", "length", "milliseconds", "sample")],
        ("user_data", ctypes.c_void_p),
        ("name", ctypes.c_char * 8),
    ]


@cache
def _espeak():
    library = ctypes.CDLL(LIBRARY)
    return library, library.espeak_Initialize(2, 0, None, 1)  # synchronous, with phoneme events


def speak(text, voice="en-us", words_a_minute=150):
    """The samples, their rate, and the start and end of each word that spaces separate."""
    library, rate = _espeak()
    chunks, word_events, phonemes = [], [], []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_short), ctypes.c_int, ctypes.POINTER(_Event))
    def receive(samples, count, events):
        if count:
            chunks.append(np.ctypeslib.as_array(samples, (count,)).copy())
        for event in events:
            if not event.type:
                break
            if event.type == _WORD_EVENT and event.text_position:
                word_events.append((event.text_position - 1, event.milliseconds / 1000))
            elif event.type == _PHONEME_EVENT:
                phonemes.append((event.milliseconds / 1000, event.name.startswith(b"_")))
        return 0

    library.espeak_SetSynthCallback(receive)
    library.espeak_SetVoiceByName(voice.encode())
    library.espeak_SetParameter(1, words_a_minute, 0)
    encoded = text.encode() + b"\0"
    library.espeak_Synth(encoded, ctypes.c_size_t(len(encoded)), 0, 1, 0, 0x1001, None, None)  # UTF-8, end pause
    samples = np.concatenate(chunks).astype(np.float32) / 32768

    positions = [match.start() for match in re.finditer(r"\S+", text)]
    starts = {}
    for position, time in word_events:
        starts.setdefault(bisect_right(positions, position) - 1, time)
    known = sorted(starts)
    times = []
    for word, following in zip(known, [*known[1:], len(positions)]):
        start, limit = starts[word], starts.get(following, len(samples) / rate)
        sounds = [n for n, (time, is_pause) in enumerate(phonemes[:-1]) if start <= time < limit and not is_pause]
        start, end = (phonemes[sounds[0]][0], phonemes[sounds[-1] + 1][0]) if sounds else (start, limit)
        edges = np.linspace(start, end, following - word + 1)  # espeak-ng says "of the" as one word
        times += zip(edges, edges[1:])
    assert len(times) == len(positions)
    return samples, rate, times


def sentence(rng):
    def clause():
        return " ".join(rng.choice(options.split("|")) for options in (_WHO, _DID, _WHAT, _WHEN))

    text = f"{clause()}, and {clause()}." if rng.random() < 0.4 else f"{clause()}."
    return text[0].upper() + text[1:]


def spoken_cut(folder, cut_id, seconds, seed, voice="en-us", punctuated=True, sampling_rate=None):
    """A cut of at least this length without word times, and the true times of its words.

    Without punctuation the speech runs on for 20 s and more between pauses, so no split is an easy one.
    """
    rng = random.Random(seed)
    texts, parts, times, elapsed = [], [], [], 0.0
    while elapsed < seconds:
        text = sentence(rng)
        if not punctuated:
            text = re.sub("[.,]", "", " ".join([text, *[sentence(rng) for _ in range(4)]])).lower()
        samples, rate, own = speak(text, voice)
        texts.append(text)
        parts.append(samples)
        times += [(start + elapsed, end + elapsed) for start, end in own]
        elapsed += len(samples) / rate
    samples = np.concatenate(parts)
    if sampling_rate:
        from scipy.signal import resample_poly

        samples, rate = resample_poly(samples, sampling_rate, rate), sampling_rate
    samples = 0.8 * samples + np.random.default_rng(seed).normal(0, 0.002, len(samples))
    path = folder / f"{cut_id}.wav"
    soundfile.write(path, samples, rate)
    cut = Recording.from_file(path).to_cut()
    cut.supervisions = [SupervisionSegment(cut_id, cut.recording_id, 0, cut.duration, text=" ".join(texts))]
    return cut, times


def placement(pieces, times, kept_ids):
    """For each word: is it in a kept piece that holds its middle, and how many of its seconds lie outside that piece.

    ``pieces`` are all the parts of one cut, set-aside ones included.
    """
    owners = [p for p in sorted(pieces, key=lambda p: p.start) for s in p.supervisions for _ in s.text.split()]
    assert len(owners) == len(times)
    placed = [p.id in kept_ids and p.start <= (start + end) / 2 <= p.end for p, (start, end) in zip(owners, times)]
    clipped = [max(p.start - start, end - p.end, 0.0) for p, (start, end) in zip(owners, times)]
    return np.array(placed), np.array(clipped)
