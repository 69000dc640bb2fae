"""fairseq's wav2vec manifest: a root folder, then lines of a path and a number of samples. Labels lie beside it."""

import os
import re
from collections.abc import Iterator
from itertools import repeat

from preflight.corpus.fields import NO_TEXT
from preflight.corpus.formats.headers import Clip, clip_tasks, sampling_rate
from preflight.corpus.inputs import Input
from preflight.corpus.lines import BadLine, numbered_lines
from preflight.corpus.workers import Task
from preflight.errors import InputError

LABEL_SUFFIXES = ("wrd", "ltr", "phn", "bpe", "txt")
_START = re.compile(rb"\s*[^\t\r\n]*[ \t]*[\r\n]\s*[^\t\r\n]+\t *\d+\s*?([\r\n]|$)")


def recognises(given: Input) -> bool:
    return not given.is_pipe and bool(_START.match(given.head))


def tasks(given: Input) -> Iterator[Task]:
    return clip_tasks(given.name, _clips(given), "")


def _clips(given: Input) -> Iterator[Clip]:
    rows = ((number, line.strip()) for number, line in numbered_lines(given.path) if line.strip())
    root = "" if "\t" in given.head.decode(errors="replace").strip().splitlines()[0].strip() else next(rows)[1]
    labels, rate = _label_file(given), 0.0
    texts = (line for _, line in numbered_lines(labels)) if labels else repeat(None)
    for number, line in rows:
        path, _, samples = (part.strip() for part in line.rpartition("\t"))
        if not (path and samples.isdecimal()):
            cause = "expected a path, a tab and a number of samples. Repair or remove the line."
            raise BadLine(number, cause).located(given.name)
        text = next(texts, None)
        if labels and text is None:
            raise InputError(f"{labels}: it ends before {given.name}, line {number}. Write one line for each clip.")
        if text is not None:
            text = " ".join((text.replace(" ", "").replace("|", " ") if labels.endswith(".ltr") else text).split())
        rate = rate or sampling_rate(given, os.path.join(root, path))
        yield Clip(path, text, round(int(samples) / rate, 8))
    if labels and any(text and text.strip() for text in texts):
        raise InputError(f"{labels}: it has more lines than {given.name} has clips. Write one line for each clip.")


def _label_file(given: Input) -> str:
    """``--text-field`` is its suffix, as fairseq's ``labels`` is."""
    stem, wanted = os.path.splitext(given.path)[0], given.fields.text
    if wanted == NO_TEXT:
        return ""
    if wanted and not os.path.isfile(f"{stem}.{wanted}"):
        raise InputError(f"{stem}.{wanted}: no such file. For fairseq, --text-field is the label file's suffix.")
    paths = (f"{stem}.{suffix}" for suffix in ([wanted] if wanted else LABEL_SUFFIXES))
    return next((path for path in paths if os.path.isfile(path) and path != given.path), "")
