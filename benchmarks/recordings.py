"""WAV files for a manifest's lengths and transcripts, and a record of what each training step took.

The sound is noise, since memory does not depend on it. Each cut is its own stretch of one of a few files.
"""

import json
import random
import statistics
from pathlib import Path

import numpy as np
import soundfile
import torch
from lhotse import CutSet, MonoCut, Recording, SupervisionSegment

from preflight.corpus.cutsets import transcript

RATE, FILES = 16_000, 8


def write_speech(manifest, folder):
    """Writes cuts.jsonl.gz and NeMo's train.json, and every 20th cut as dev_cuts.jsonl.gz and dev.json."""
    folder, generator = Path(folder), random.Random(0)
    spoken = [(cut.duration, transcript(cut)) for cut in CutSet.from_file(manifest)]
    length = 60 + max(seconds for seconds, _ in spoken)
    recordings = []
    for number in range(FILES):
        samples = np.random.default_rng(number).normal(0, 0.1, int(length * RATE))
        soundfile.write(folder / f"{number}.wav", samples, RATE)
        recordings.append(Recording.from_file(folder.absolute() / f"{number}.wav"))
    starts, cuts = generator.sample(range(FILES * 6000), len(spoken)), []
    for number, ((seconds, text), place) in enumerate(zip(spoken, starts)):
        recording = recordings[place % FILES]
        supervision = SupervisionSegment(str(number), recording.id, 0, seconds, text=text)
        cuts.append(MonoCut(str(number), place // FILES / 100, seconds, 0, [supervision], recording=recording))
    for chosen, name, nemo_name in ((cuts, "cuts", "train"), (cuts[::20], "dev_cuts", "dev")):
        CutSet.from_cuts(chosen).to_file(folder / f"{name}.jsonl.gz")
        rows = (json.dumps(_nemo_row(cut)) + "\n" for cut in chosen)
        (folder / f"{nemo_name}.json").write_text("".join(rows))


def _nemo_row(cut):
    place = {"audio_filepath": cut.recording.sources[0].source, "offset": cut.start, "duration": cut.duration}
    return place | {"text": transcript(cut), "number": int(cut.id)}


class Steps:
    """Reads CUDA's allocator itself, so that it checks preflight and does not repeat it."""

    def __init__(self):
        self.peaks, self.seconds, self.rows = [], [], {}
        self._before = torch.cuda.memory_stats()
        torch.cuda.reset_peak_memory_stats()

    def after_step(self, epoch, rows, seconds):
        self.peaks.append(torch.cuda.max_memory_allocated())
        self.seconds.append(float(seconds))
        self.rows.setdefault(epoch, []).extend(map(int, rows))
        torch.cuda.reset_peak_memory_stats()

    def record(self):
        free, total = torch.cuda.mem_get_info()
        return {
            "peaks": self.peaks,
            "seconds": self.seconds,
            "rows": self.rows,
            **{key: torch.cuda.memory_stats()[key] - self._before[key] for key in ("num_ooms", "num_alloc_retries")},
            "room": free + torch.cuda.memory_reserved(),  # the GPU without the CUDA context
        }


def summary(records, plan, cuts):
    """Of the records of all ranks and restarts."""
    peaks = [peak for record in records for peak in record["peaks"]]
    served, kept = {}, plan.kept_cuts if plan else cuts
    for record in records:
        for epoch, rows in record["rows"].items():
            served.setdefault(int(epoch), []).extend(rows)
    figures = {
        "epochs": len(served),
        "steps": len(peaks),
        "OOMs": sum(record["num_ooms"] for record in records),
        "allocator retries": sum(record["num_alloc_retries"] for record in records),
        "cuts left out": cuts - kept,
        "kept cuts missed": sum(kept - len(set(rows)) for rows in served.values()),
        "cuts twice": sum(len(rows) - len(set(rows)) for rows in served.values()),
        "audio a step": f"{statistics.mean(s for record in records for s in record['seconds']):,.0f} s",
        "median fill": f"{statistics.median(peaks) / records[0]['room']:.1%}",
    }
    if plan is None:
        return figures
    over = sum(peak > plan.budget.usable_bytes for peak in peaks)
    return {"probes": plan.profile.steps, "probe OOMs": plan.profile.ooms, **figures, "over budget": over}


def print_row(name, figures):
    print(f"{name}: " + ", ".join(f"{key} {value}" for key, value in figures.items()), flush=True)
