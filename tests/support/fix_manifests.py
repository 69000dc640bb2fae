"""Small manifests for the tests of ``fix``, and reading its output back with lhotse."""

import gzip
import json
from dataclasses import dataclass

from lhotse import CutSet
from lhotse.dataset.speech_recognition import validate_for_asr

import preflight

LIMITS = {"min_cut_seconds": 1, "max_cut_seconds": 20}


def recording(name="rec", seconds=4000.0, rate=16000, channels=(0,)):
    return {
        "id": name,
        "sources": [{"type": "file", "channels": list(channels), "source": f"{name}.wav"}],
        "sampling_rate": rate,
        "num_samples": round(seconds * rate),
        "duration": seconds,
        "channel_ids": list(channels),
    }


def prose(seconds, label="w"):
    """Two distinct words a second."""
    return " ".join(f"{label}{number:03}x" for number in range(max(round(2 * seconds), 1)))


def supervision(name, start, seconds, text, **fields):
    item = {"id": name, "recording_id": "rec", "start": start, "duration": seconds, "channel": 0, "text": text}
    return {key: value for key, value in {**item, **fields}.items() if value is not None}


def word_times(words, start, step=0.5, length=0.4):
    return {"word": [[word, round(start + step * number, 3), length, None] for number, word in enumerate(words)]}


def cut(name, start, seconds, text=..., *, timed=False, supervisions=None, rec="rec", fields=None, **spoken):
    text = prose(seconds) if text is ... else text
    if timed:
        step = seconds / len(text.split())
        spoken["alignment"] = word_times(text.split(), start, step, 0.8 * step)
    if supervisions is None:
        supervisions = [supervision(name, 0, seconds, text, recording_id=rec, **spoken)]
    item = {"id": name, "start": start, "duration": seconds, "channel": 0, "supervisions": supervisions}
    return {**item, "recording": recording(rec), "type": "MonoCut", **(fields or {})}


def write(path, items):
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt", encoding="utf-8") as file:
        file.writelines(json.dumps(item, ensure_ascii=False) + "\n" for item in items)
    return path


def content(path):
    with (gzip.open if str(path).endswith(".gz") else open)(path, "rb") as file:
        return file.read()


def text_of(cut):
    return " ".join(s.text for s in sorted(cut.supervisions, key=lambda s: s.start) if s.text)


@dataclass
class Fixed:
    result: object
    kept: list
    aside: list

    @property
    def texts(self):
        return [text_of(cut) for cut in self.kept]

    @property
    def spans(self):
        return [(round(cut.start, 4), round(cut.end, 4)) for cut in self.kept]

    @property
    def reasons(self):
        return {cut.id: cut.preflight["reason"] for cut in self.aside}


def run(folder, source, **options):
    """Fix a manifest, and check what must always hold: lhotse accepts the output, and fixing it changes nothing."""
    options = {**({} if "plan" in options else LIMITS), "progress": False, **options}
    source = write(folder / "cuts.jsonl", source) if isinstance(source, list) else source
    result = preflight.fix(source, folder / "fixed.jsonl.gz", **options)
    kept, aside = (list(CutSet.from_jsonl_lazy(path)) for path in (result.output_path, result.set_aside_path))
    assert (len(kept), len(aside)) == (result.written.cuts, result.set_aside.cuts)
    if kept:
        validate_for_asr(CutSet.from_cuts(kept))
        again = preflight.fix(result.output_path, folder / "again.jsonl.gz", **options)
        assert content(again.output_path) == content(result.output_path)
        assert again.unchanged.cuts == len(kept)
    return Fixed(result, kept, aside)
