"""Generated cut manifests with realistic lengths, text and line size.

python -m benchmarks.corpora OUT.jsonl.gz --cuts 1000000 [--shape heavy] [--style plain|aligned|mixed]
python -m benchmarks.corpora OUT.jsonl.gz --cuts 1000000 --quantiles corpus_quantiles.json --shape wenetspeech
"""

import argparse
import csv
import json
from contextlib import ExitStack
from pathlib import Path

import msgspec
import numpy as np
from isal import igzip

TABLES = {"csv": "SpeechBrain's CSV", "voice": "Common Voice's two tables", "jsonl": "JSON lines"}
SYLLABLES = (
    "a an ar be ca de di en er es fo ge ha in is ka la li ma me na ne o on or pa ra re ri sa se ta te ti to u ve"
).split()


def durations(shape, count, generator, quantiles=None):
    """``heavy``: log-normal with a median of 5.4 s, and 1% in a Pareto tail up to 162 s. ``read``: like LibriSpeech.

    With ``quantiles``, a file of published duration tables: the largest table of the corpus named ``shape``.
    """
    if quantiles is not None:
        tables = [table for table in json.loads(Path(quantiles).read_text())["tables"] if table["corpus"] == shape]
        table = max(tables, key=lambda table: table["count"] or 0)
        points = {0.0: table["min"], **{float(key): value for key, value in table["quantiles"].items()}}
        points |= {100 - 100 / count * 3: max(points.values()) * 2, 100.0: table["max"]}
        levels = sorted(level for level, value in points.items() if value is not None)
        values = np.log(np.clip([points[level] for level in levels], 0.1, table["max"]))
        seconds = np.exp(np.interp(generator.uniform(0, 100, count), levels, values))
    elif shape == "read":
        short = generator.random(count) < 0.25
        seconds = np.where(short, generator.uniform(1.5, 12, count), generator.normal(14.3, 1.6, count)).clip(1, 24.5)
    else:
        tail = generator.random(count) < 0.01
        seconds = generator.lognormal(np.log(5.4), 0.6, count)
        seconds = np.where(tail, 15 * (1 + generator.pareto(2, count)), seconds).clip(0.3, 162.26)
    return seconds.round(2)


def cuts(count, shape="heavy", style="plain", seed=0, quantiles=None):
    generator = np.random.default_rng(seed)
    vocabulary = ["".join(generator.choice(SYLLABLES, size)) for size in generator.integers(1, 5, 20_000)]
    stream = [vocabulary[rank % len(vocabulary)] for rank in generator.zipf(1.15, 500_000)]
    for start in range(0, count, 100_000):
        size = min(100_000, count - start)
        lengths = (
            durations(shape, count, generator, quantiles)[:size] if quantiles else durations(shape, size, generator)
        )
        words = np.maximum(lengths * generator.normal(2.7, 0.4, size).clip(1.2, 4), 1).astype(int)
        places = generator.integers(0, len(stream) - 5000, size)
        for row, (seconds, number, place) in enumerate(
            zip(lengths.tolist(), words.tolist(), places.tolist()), start + seed * count
        ):
            cut = mono_cut(row, seconds, stream[place : place + number], style == "aligned")
            yield mixed_cut(cut, row) if style == "mixed" else cut


def mono_cut(row, seconds, words, aligned=False):
    name = f"{row * 7919 % 8999}-{row // 40 * 104_729 % 299_993}-{row:07}"
    supervision = {"id": name, "recording_id": name, "start": 0.0, "duration": seconds, "channel": 0}
    supervision |= {"text": " ".join(words), "language": "English", "speaker": name.split("-")[0]}
    if aligned:
        each = seconds / len(words)
        supervision["alignment"] = {
            "word": [[w, round(n * each, 2), round(each, 2), None] for n, w in enumerate(words)]
        }
    features = {"type": "kaldi-fbank", "num_frames": round(seconds * 100), "num_features": 80, "frame_shift": 0.01}
    features |= {"sampling_rate": 16000, "start": 0, "duration": seconds, "storage_type": "lilcom_chunky"}
    features |= {"storage_path": f"data/fbank/feats-{row % 15}.lca", "storage_key": f"{row * 91_193},{row % 50_021}"}
    recording = {"id": name, "sources": [{"type": "file", "channels": [0], "source": f"download/train/{name}.flac"}]}
    recording |= {
        "sampling_rate": 16000,
        "num_samples": round(seconds * 16000),
        "duration": seconds,
        "channel_ids": [0],
    }
    cut = {"id": name, "start": 0, "duration": seconds, "channel": 0, "supervisions": [supervision]}
    return cut | {"features": features | {"channels": 0}, "recording": recording, "type": "MonoCut"}


def mixed_cut(speech, row):
    noise = mono_cut(row + 1, speech["duration"], []) | {"supervisions": []}
    tracks = [
        {"cut": speech, "type": "MonoCut", "offset": 0.0},
        {"cut": noise, "type": "MonoCut", "offset": 0.0, "snr": 15},
    ]
    return {"id": speech["id"], "tracks": tracks, "type": "MixedCut"}


def write(path, items):
    with igzip.IGzipFile(path, "wb", compresslevel=3, mtime=0) as file:
        lines = []
        for item in items:
            lines.append(msgspec.json.format(msgspec.json.encode(item), indent=0) + b"\n")
            if len(lines) == 2000:
                file.write(b"".join(lines))
                lines = []
        file.write(b"".join(lines))
    return path


def cached(folder, count, shape="heavy", style="plain", seed=0, quantiles=None):
    path = Path(folder) / f"{shape}-{style}-{count}-{seed}.jsonl.gz"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path.with_suffix(".part"), cuts(count, shape, style, seed, quantiles)).rename(path)
    return path


def cached_table(folder, count, style, shape="read", seed=0):
    """The clips of a generated corpus. For CSV, every tenth text has a comma and a quote."""
    path = Path(folder) / f"{shape}-{style}-{count}-{seed}" / ("train.tsv" if style == "voice" else f"train.{style}")
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with igzip.open(cached(folder, count, shape, seed=seed)) as manifest, ExitStack() as stack:
        file = stack.enter_context(path.with_suffix(".part").open("w", encoding="utf-8", newline=""))
        table = csv.writer(file, delimiter="," if style == "csv" else "\t")
        if style == "voice":
            lengths = stack.enter_context(path.with_name("clip_durations.tsv").open("w"))
            lengths.write("clip\tduration[ms]\n")
            table.writerow(("client_id", "path", "sentence"))
        elif style == "csv":
            table.writerow(("ID", "duration", "wav", "spk_id", "wrd"))
        for row, cut in enumerate(map(msgspec.json.decode, manifest)):
            name, seconds, (spoken,) = cut["id"], cut["duration"], cut["supervisions"]
            if style == "voice":
                lengths.write(f"{name}.mp3\t{round(seconds * 1000)}\n")
                table.writerow((spoken["speaker"], f"{name}.mp3", spoken["text"]))
            elif style == "csv":
                text = spoken["text"] + ', "so"' * (row % 10 == 0)
                table.writerow((name, seconds, f"$data_root/{name}.flac", spoken["speaker"], text))
            else:
                file.write(json.dumps({"id": name, "duration": seconds, "text": spoken["text"]}) + "\n")
    return path.with_suffix(".part").rename(path)


def example_cuts():
    """examples/cuts.jsonl.gz: 1,500 cuts with the faults that real corpora have."""
    found = list(cuts(1500, seed=4))
    found[400] = mono_cut(400, 96.4, ["mela", "tori", "an", "sadi"])
    found[900] = mono_cut(900, 0.4, found[901]["supervisions"][0]["text"].split() * 2)
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out")
    parser.add_argument("--cuts", type=int, help="default: the example's cuts")
    parser.add_argument("--shape", default="heavy")
    parser.add_argument("--style", default="plain")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quantiles")
    given = parser.parse_args()
    write(
        given.out,
        cuts(given.cuts, given.shape, given.style, given.seed, given.quantiles) if given.cuts else example_cuts(),
    )
