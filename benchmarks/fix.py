"""``preflight fix`` against lhotse's ``filter`` and ``to_file``, on a manifest in which 1% of the cuts need repair.

python -m benchmarks.fix [--cuts 1000000] [--skip-lhotse]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from isal import igzip

CUTS_A_RECORDING = 200
LHOTSE = (
    "import sys; from lhotse import CutSet; "
    "CutSet.from_file(sys.argv[1]).filter(lambda cut: 1 <= cut.duration <= 20).to_file(sys.argv[2])"
)
PREFLIGHT = "from preflight.cli import main; main()"


def write_manifest(path: Path, count: int, short_share: float) -> None:
    """Cuts with a recording and features. Of the 1% to repair, the long ones have word times."""
    rng = random.Random(0)
    vocabulary = ["".join(rng.choices("ETAOINSHRDLUCMFW", k=rng.randint(2, 8))) for _ in range(20_000)]
    start = 0.0
    with igzip.open(path, "wb", compresslevel=2) as file:
        for number in range(count):
            name, cut_id = f"talk{number // CUTS_A_RECORDING}", f"utterance-{number}"
            start = start if number % CUTS_A_RECORDING else 0.0
            low, high = (2, 18) if rng.random() >= 0.01 else (0.3, 0.9) if rng.random() < short_share else (21, 60)
            seconds = round(rng.uniform(low, high), 2)
            words = rng.choices(vocabulary, k=max(round(2.5 * seconds), 1))
            supervision = {"id": cut_id, "recording_id": name, "start": 0.0, "duration": seconds, "channel": 0}
            supervision |= {"text": " ".join(words), "language": "English", "speaker": name}
            if seconds > 20:
                step = seconds / len(words)
                rows = [[w, round(start + n * step, 2), round(0.8 * step, 2), None] for n, w in enumerate(words)]
                supervision["alignment"] = {"word": rows}
            features = {"type": "kaldi-fbank", "num_frames": round(100 * seconds), "num_features": 80}
            features |= {"frame_shift": 0.01, "sampling_rate": 16000, "start": start, "duration": seconds}
            features |= {"storage_type": "lilcom_chunky", "storage_path": "data/fbank/feats.lca"}
            features |= {"storage_key": f"{number * 90_000},45000,45000", "recording_id": name, "channels": 0}
            recording = {"id": name, "sources": [{"type": "file", "channels": [0], "source": f"audio/{name}.flac"}]}
            recording |= {"sampling_rate": 16000, "num_samples": 57_600_000, "duration": 3600.0, "channel_ids": [0]}
            cut = {"id": cut_id, "start": start, "duration": seconds, "channel": 0, "supervisions": [supervision]}
            cut |= {"features": features, "recording": recording, "type": "MonoCut"}
            file.write(json.dumps(cut).encode() + b"\n")
            start = round(start + seconds + 0.1, 2)


def measure(label: str, code: str, *arguments: object) -> float:
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-c", code, *map(str, arguments)], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{label} failed")
    seconds, cpu_seconds = time.perf_counter() - began, usage.ru_utime + usage.ru_stime
    print(f"{label}: {seconds:.1f} s, {cpu_seconds:.1f} s of CPU, largest process {usage.ru_maxrss / 1024:.0f} MiB")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuts", type=int, default=1_000_000)
    parser.add_argument("--short-share", type=float, default=0.5, help="of the cuts to repair; the rest are long")
    parser.add_argument("--skip-lhotse", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "cuts.jsonl.gz"), Path(folder, "fixed.jsonl.gz")
        write_manifest(source, options.cuts, options.short_share)
        print(f"{options.cuts:,} cuts, {source.stat().st_size / 2**20:.0f} MiB gzipped", flush=True)
        limits = ("--min-cut-seconds", 1, "--max-cut-seconds", 20)
        ours = measure("preflight fix", PREFLIGHT, "fix", source, "-o", output, *limits)
        if not options.skip_lhotse:
            print(f"{measure('lhotse', LHOTSE, source, output) / ours:.1f} times faster")


if __name__ == "__main__":
    main()
