"""The speed of ``fix`` in each format, through the command and through Python, where 1% of the cuts need repair.

python -m benchmarks.fix [--cuts 1000 100000 1000000] [--formats cuts nemo kaldi dataset] [--lhotse]
"""

import argparse
import io
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from isal import igzip

CUTS_A_RECORDING = 200
DATASET_SHARE = 0.01  # of the cuts, since a dataset holds its audio
RATE = 8000
COMMAND = "from preflight.cli import main; main()"
LIMITS = "min_cut_seconds=1, max_cut_seconds=20"
FUNCTION = f"import sys, preflight; preflight.fix(sys.argv[1], sys.argv[2], {LIMITS})"
LOAD = "import sys, datasets, preflight; rows = datasets.load_from_disk(sys.argv[1])"
LHOTSE = (
    "import sys; from lhotse import CutSet; "
    "CutSet.from_file(sys.argv[1]).filter(lambda cut: 1 <= cut.duration <= 20).to_file(sys.argv[2])"
)


class Clip(NamedTuple):
    id: str
    talk: str
    start: float
    seconds: float
    text: str
    times: list[tuple[str, float, float]]  # of a long clip's words, from its start


def clips(count: int, faulty_share: float, short_share: float) -> Iterator[Clip]:
    rng = random.Random(0)
    vocabulary = ["".join(rng.choices("ETAOINSHRDLUCMFW", k=rng.randint(2, 8))) for _ in range(20_000)]
    start = 0.0
    for number in range(count):
        talk, start = f"talk{number // CUTS_A_RECORDING:06}", start if number % CUTS_A_RECORDING else 0.0
        low, high = (2, 18) if rng.random() >= faulty_share else (0.3, 0.9) if rng.random() < short_share else (21, 60)
        seconds = round(rng.uniform(low, high), 2)
        words = rng.choices(vocabulary, k=max(round(2.5 * seconds), 1))
        step = seconds / len(words)
        times = [(word, round(n * step, 2), round(0.8 * step, 2)) for n, word in enumerate(words * (seconds > 20))]
        yield Clip(f"{talk}-{number:08}", talk, start, seconds, " ".join(words), times)
        start = round(start + seconds + 0.1, 2)


def write_cuts(path: Path, given: Iterator[Clip]) -> None:
    """With a recording and features."""
    with igzip.open(path, "wb", compresslevel=2) as file:
        for number, (name, talk, start, seconds, text, times) in enumerate(given):
            supervision = {"id": name, "recording_id": talk, "start": 0.0, "duration": seconds, "channel": 0}
            supervision |= {"text": text, "language": "English", "speaker": talk}
            if times:
                supervision["alignment"] = {
                    "word": [[w, round(start + at, 2), length, None] for w, at, length in times]
                }
            features = {"type": "kaldi-fbank", "num_frames": round(100 * seconds), "num_features": 80}
            features |= {"frame_shift": 0.01, "sampling_rate": 16000, "start": start, "duration": seconds}
            features |= {"storage_type": "lilcom_chunky", "storage_path": "data/fbank/feats.lca"}
            features |= {"storage_key": f"{number * 90_000},45000,45000", "recording_id": talk, "channels": 0}
            recording = {"id": talk, "sources": [{"type": "file", "channels": [0], "source": f"audio/{talk}.flac"}]}
            recording |= {"sampling_rate": 16000, "num_samples": 576_000_000, "duration": 36000.0, "channel_ids": [0]}
            cut = {"id": name, "start": start, "duration": seconds, "channel": 0, "supervisions": [supervision]}
            cut |= {"features": features, "recording": recording, "type": "MonoCut"}
            file.write(json.dumps(cut).encode() + b"\n")


def timed_words(clip: Clip) -> list[dict[str, object]]:
    return [{"word": word, "start": at, "end": round(at + length, 2)} for word, at, length in clip.times]


def write_nemo(path: Path, given: Iterator[Clip]) -> None:
    with path.open("w") as file:
        for clip in given:
            row = {"audio_filepath": f"/audio/{clip.talk}.flac", "offset": clip.start, "duration": clip.seconds}
            row |= {"text": clip.text, "lang": "en", **({"words": timed_words(clip)} if clip.times else {})}
            print(json.dumps(row), file=file)


def write_kaldi(path: Path, given: Iterator[Clip]) -> None:
    path.mkdir()
    speakers: dict[str, list[str]] = {}
    with ExitStack() as stack:
        names = ("segments", "text", "utt2spk", "utt2dur", "ctm")
        segments, text, owners, lengths, ctm = (stack.enter_context((path / name).open("w")) for name in names)
        for clip in given:
            print(clip.id, clip.talk, clip.start, round(clip.start + clip.seconds, 2), file=segments)
            print(clip.id, clip.text, file=text)
            print(clip.id, clip.talk, file=owners)
            print(clip.id, clip.seconds, file=lengths)
            ctm.writelines(f"{clip.id} 1 {at} {length} {word}\n" for word, at, length in clip.times)
            speakers.setdefault(clip.talk, []).append(clip.id)
    (path / "wav.scp").write_text("".join(f"{talk} /audio/{talk}.flac\n" for talk in speakers))
    (path / "spk2utt").write_text("".join(f"{talk} {' '.join(names)}\n" for talk, names in speakers.items()))


def write_dataset(path: Path, given: Iterator[Clip]) -> None:
    """Each row holds its audio, and no column gives its length."""
    import datasets
    import numpy as np
    import soundfile

    noise, rows = np.random.default_rng(0).integers(-99, 99, 60 * RATE, np.int16), []
    for clip in given:
        soundfile.write(file := io.BytesIO(), noise[: round(clip.seconds * RATE)], RATE, format="FLAC")
        row = {"id": clip.id, "audio": {"bytes": file.getvalue(), "path": None}, "text": clip.text}
        row |= {"meeting_id": clip.talk, "begin_time": clip.start, "end_time": clip.start + clip.seconds}
        rows.append(row | {"words": timed_words(clip)})
    datasets.disable_progress_bars()
    datasets.Dataset.from_list(rows).cast_column("audio", datasets.Audio(decode=False)).save_to_disk(path)


FORMATS = {
    "cuts": (write_cuts, ".jsonl.gz"),
    "nemo": (write_nemo, ".json"),
    "kaldi": (write_kaldi, ""),
    "dataset": (write_dataset, ""),
}


def measure(label: str, code: str, *arguments: object) -> None:
    began = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    _, status, usage = os.wait4(subprocess.Popen([sys.executable, "-c", code, *map(str, arguments)], **quiet).pid, 0)
    if status:
        sys.exit(f"{label} failed")
    seconds, cpu_seconds = time.perf_counter() - began, usage.ru_utime + usage.ru_stime
    print(f"  {label}: {seconds:.1f} s, {cpu_seconds:.2f} s of CPU, largest process {usage.ru_maxrss / 1024:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuts", type=int, nargs="+", default=[1000, 100_000, 1_000_000])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--faulty-share", type=float, default=0.01)
    parser.add_argument("--short-share", type=float, default=0.5, help="of the cuts to repair; the rest are long")
    parser.add_argument("--lhotse", action="store_true", help="also time lhotse's filter and to_file, which drop them")
    options = parser.parse_args()
    for name, count in [(name, count) for name in options.formats for count in options.cuts]:
        write, suffix = FORMATS[name]
        count = max(round(count * DATASET_SHARE), 100) if name == "dataset" else count
        with tempfile.TemporaryDirectory() as folder:
            source, output = Path(folder, f"in{suffix}"), Path(folder, f"fixed{suffix}")
            if not (writer := os.fork()):  # the peak memory of this process would count for its children
                write(source, clips(count, options.faulty_share, options.short_share))
                os._exit(0)
            os.waitpid(writer, 0)
            print(f"{name}, {count:,} cuts", flush=True)
            if name == "dataset":
                measure("load_from_disk alone", LOAD, source)
                measure("fix_dataset", f"{LOAD}; preflight.fix_dataset(rows, {LIMITS})", source)
                continue
            measure("scan", COMMAND, "scan", source)
            measure("fix, command", COMMAND, "fix", source, "-o", output, "--min-cut-seconds=1", "--max-cut-seconds=20")
            measure("fix, Python", FUNCTION, source, output)
            if name == "cuts" and options.lhotse:
                measure("lhotse", LHOTSE, source, output)


if __name__ == "__main__":
    main()
