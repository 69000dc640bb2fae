"""The length of audio from its header, without decoding it."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import BinaryIO, NamedTuple, cast

from preflight.corpus.columns import Chunk, clip_chunk
from preflight.corpus.faults import USUAL_RATE
from preflight.corpus.fields import unit_advice
from preflight.corpus.inputs import Input
from preflight.corpus.manifests import Place
from preflight.corpus.tokens import Tokenizer
from preflight.corpus.workers import Task
from preflight.errors import InputError

CLIPS_PER_TASK = 512
_PLACES = (("", ""), ("wavs", ".wav"), ("clips", ""), ("wavs", ""), ("", ".wav"), ("wav", ".wav"))


class Clip(NamedTuple):
    id: str
    text: str | None
    length: float | str  # seconds, or the path of the audio
    origin: str = ""  # where the path was found, for errors


def read_header(audio: str | BinaryIO) -> tuple[float, int]:
    """Seconds and sampling rate of a path or an open file. A ``ValueError`` says why not."""
    import soundfile

    name, opened = "its audio", cast(object, audio)
    if isinstance(audio, str):
        if re.match(r"\w+://", audio):
            raise ValueError(f"{audio} is a URL, and preflight opens none")
        if not os.path.isfile(audio):  # a pipe would block
            raise ValueError(f"there is no file {audio}")
        name, opened = audio, os.fsencode(audio) if os.name == "posix" else audio
    try:
        with soundfile.SoundFile(opened) as file:
            return file.frames / file.samplerate, file.samplerate
    except (RuntimeError, TypeError) as error:
        cause = str(getattr(error, "error_string", error)).rstrip(".")
        raise ValueError(f"soundfile cannot read {name} ({cause})") from None


def find_audio(folder: str, name: str) -> str:
    """Where a table in ``folder`` keeps a file. Common Voice has ``clips``; LJSpeech has ``wavs``, and no suffixes."""
    places = (os.path.join(folder, below, name) + suffix for below, suffix in _PLACES)
    return name if "://" in name else next(filter(os.path.isfile, places), name)


def sampling_rate(given: Input, audio: str) -> float:
    """For lengths in samples: the user's, that of one of the files, or else 16 kHz, which a finding then says."""
    if given.fields.per_second:
        return given.fields.per_second
    if given.fields.duration:
        raise InputError(f"{given.name}: {unit_advice(given.fields.duration)}.")
    with suppress(ValueError):
        return read_header(audio)[1]
    given.assumed_rate = USUAL_RATE
    return USUAL_RATE


def clip_tasks(name: str, clips: Iterable[Clip], advice: str) -> Iterator[Task]:
    """Headers are read by the scanner's workers. ``advice`` ends the error for one that cannot be read."""
    clips = iter(clips)
    while batch := list(islice(clips, CLIPS_PER_TASK)):
        if known := not any(isinstance(clip.length, str) for clip in batch):
            batch += islice(clips, 7 * CLIPS_PER_TASK)
        yield Task(partial(_read_clips, advice), batch, Place(name), run_here=known, needs_fork=True)


def _read_clips(advice: str, clips: list[Clip], tokenizer: Tokenizer) -> list[Chunk]:
    measured = []
    for clip in clips:
        try:
            measured.append(read_header(clip.length) if isinstance(clip.length, str) else (clip.length, 0))
        except ValueError as error:
            raise InputError(f"{clip.origin}: {error}. {advice}") from None
    seconds, rates = zip(*measured)
    return [clip_chunk([clip.id for clip in clips], seconds, [clip.text for clip in clips], rates, tokenizer)]
