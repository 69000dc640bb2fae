"""Scanning speed for each input format, beside the usual way to get the same lengths.

python -m benchmarks.formats [--rows 100000] [--files 5000] [--write docs/benchmarks.md]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import datasets
import lhotse
import numpy as np
import soundfile
from lhotse.kaldi import load_kaldi_data_dir

import preflight
from benchmarks.speed import update_table

TEXT = "the quick brown fox jumps over the lazy dog while seven good wizards vex him with loud music " * 9


def write_lines(path, lines):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def manifests(folder, count):
    """Each format's name, what to scan, and the usual way."""
    seconds = np.random.default_rng(0).uniform(1, 20, count).round(2).tolist()
    rows = [(f"clip{row:08}", length, TEXT[: int(14 * length)].strip()) for row, length in enumerate(seconds)]
    entries = (json.dumps({"audio_filepath": f"{n}.wav", "duration": s, "text": t}) for n, s, t in rows)
    nemo = write_lines(folder / "nemo.json", entries)
    yield "NeMo", nemo, "json.loads", lambda: [json.loads(line)["duration"] for line in nemo.read_text().splitlines()]

    kaldi = folder / "kaldi"
    lines = {"segments": "{0} {0} 0 {1}", "text": "{0} {2}", "wav.scp": "{0} {0}.wav", "reco2dur": "{0} {1}"}
    for name, line in (lines | {"utt2spk": "{0} {0}"}).items():
        write_lines(kaldi / name, (line.format(*row) for row in rows))
    yield "Kaldi", kaldi, "lhotse load_kaldi_data_dir", lambda: load_kaldi_data_dir(kaldi, 16_000)

    pair = [folder / "recordings.jsonl.gz", folder / "supervisions.jsonl.gz"]
    for manifest, path in zip(load_kaldi_data_dir(kaldi, 16_000), pair):
        manifest.to_file(path)
    yield "lhotse pair", pair, "lhotse load_manifest", lambda: list(map(lhotse.load_manifest, pair))

    table = datasets.Dataset.from_dict(dict(zip(("id", "duration", "text"), zip(*rows))))
    table.to_parquet(folder / "train.parquet")
    yield "Parquet, duration column", folder / "train.parquet", None, None
    yield "Dataset, duration column", table, "a loop over rows", lambda: [row["duration"] for row in table]


def audio(folder, count):
    (folder / "audio").mkdir()
    paths = [folder / "audio" / f"{row}.flac" for row in range(count)]
    for path in paths:
        soundfile.write(path, np.zeros(16_000, np.int16), 16_000)
    yield (
        "Audio folder",
        folder / "audio",
        "lhotse from_dir",
        lambda: lhotse.RecordingSet.from_dir(folder / "audio", "*.flac", 2),
    )
    table = datasets.Dataset.from_dict({"audio": [{"bytes": path.read_bytes(), "path": None} for path in paths]})
    table.to_parquet(folder / "audio.parquet")
    yield "Parquet, audio headers", folder / "audio.parquet", None, None


def best_seconds(function):
    times = []
    for _ in range(3):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--files", type=int, default=5_000)
    parser.add_argument("--write", type=Path, help="update the table between this page's formats markers")
    arguments, lines = parser.parse_args(), []
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        for make, count in ((manifests, arguments.rows), (audio, arguments.files)):
            for name, source, usual, function in make(Path(folder), count):
                own = best_seconds(lambda source=source: preflight.scan(source, progress=False))
                other = f"{usual}: {best_seconds(function):.2f} s" if function else ""
                lines.append(f"| {name} | {count:,} | {own:.2f} s | {other} |")
                print(lines[-1], flush=True)
    if arguments.write:
        update_table(arguments.write, "formats", lines)


if __name__ == "__main__":
    main()
