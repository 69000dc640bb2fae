"""The same clips as a NeMo manifest, a Kaldi folder and a dataset, fixed and read back as that format's users would."""

import io
import json
import random
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import soundfile

import preflight

RATE = 8000


@dataclass
class Clip:
    id: str
    start: float
    seconds: float
    text: str
    speaker: str = "s1"
    words: list = field(default_factory=list)  # each with its start in the clip and its duration
    parents: list = field(default_factory=list)
    reason: str = ""
    raw: object = None  # as its format stores it
    samples: object = None


def clip(name, start, seconds, timed=False, speaker="s1"):
    count = max(round(2 * seconds), 1)
    words = [(f"{name}w{n}", round(n * seconds / count, 3), round(0.8 * seconds / count, 3)) for n in range(count)]
    return Clip(f"{speaker}-{name}", start, seconds, " ".join([w[0] for w in words]), speaker, words if timed else [])


def random_clips(seed):
    rng, clips, clock = random.Random(seed), [], 0.0
    for number in range(rng.randint(4, 12)):
        seconds = round(rng.choice([0.5, 0.5, 5, 30, 50]) * rng.uniform(0.8, 1.2), 2)
        clips.append(clip(f"u{number:02}", clock, seconds, rng.random() < 0.7, rng.choice(["s1"] * 4 + ["s2"])))
        clock = round(clock + seconds + rng.choice([0, 0, 0.1, 2]), 2)
    return sorted(clips, key=lambda one: one.id)


def talk(folder, clips):
    """Noise, so that any shift of a piece shows in its samples."""
    count = round(RATE * (max(one.start + one.seconds for one in clips) + 1))
    samples = np.random.default_rng(0).integers(-9999, 9999, count, np.int16)
    soundfile.write(folder / "talk.wav", samples, RATE)
    return samples


def part(samples, start, seconds):
    return samples[round(start * RATE) : round((start + seconds) * RATE)]


def word_dicts(one):
    return [{"word": word, "start": start, "end": round(start + seconds, 3)} for word, start, seconds in one.words]


def from_dicts(words):
    return [(word["word"], word["start"], word["end"] - word["start"]) for word in words or ()]


class Nemo:
    name = "{}.json"

    def write(self, folder, clips, path="talk.wav"):
        rows = [
            {"audio_filepath": path, "offset": c.start, "duration": c.seconds, "text": c.text, "id": c.id}
            | {"speaker": c.speaker, "sampling_rate": RATE}
            | ({"words": word_dicts(c)} if c.words else {})
            for c in clips
        ]
        (folder / "in.json").write_text("".join(json.dumps(row, separators=(" , ", ":")) + "\n" for row in rows))
        return folder / "in.json"

    def fix(self, source, folder, name, **options):
        result = preflight.fix(source, folder / self.name.format(name), progress=False, **options)
        return result, Path(result.output_path), Path(result.set_aside_path)

    def read(self, path):
        clips = []
        for line in path.read_bytes().splitlines():
            row = json.loads(line)
            note = row.get("preflight", {})
            facts = row["id"], row["offset"], row["duration"], row["text"], row["speaker"], from_dicts(row.get("words"))
            clips.append(Clip(*facts, note.get("parents", []), note.get("reason", ""), line))
        return clips

    def content(self, path):
        return path.read_bytes()


class Kaldi(Nemo):
    name = "{}"

    def write(self, folder, clips, path="talk.wav"):
        speakers = sorted({c.speaker for c in clips})
        tables = {
            "wav.scp": [f"talk {folder / path}"],
            "segments": [f"{c.id} talk {c.start:.2f} {c.start + c.seconds:.4f}" for c in clips],
            "text": [f"{c.id}\t{c.text}" for c in clips],
            "utt2spk": [f"{c.id} {c.speaker}" for c in clips],
            "spk2utt": [" ".join([name, *[c.id for c in clips if c.speaker == name]]) for name in speakers],
            "spk2gender": [f"{name} f" for name in speakers],
            "utt2dur": [f"{c.id} {c.seconds}" for c in clips],
            "ctm": [f"{c.id} 1 {start} {seconds} {word} 0.9" for c in clips for word, start, seconds in c.words],
        }
        return write_tables(folder / "in", tables)

    def read(self, path):
        names = ("segments", "text", "utt2spk", "utt2dur", "utt2parents", "utt2reason")
        segments, texts, speakers, durations, parents, reasons = (table(path / name) for name in names)
        assert list(segments) == list(texts) == list(speakers) == list(durations) == sorted(segments)
        pairs = [(key, name) for name, keys in table(path / "spk2utt").items() for key in keys.split()]
        assert pairs == list(speakers.items()) and set(table(path / "spk2gender")) == set(speakers.values())
        assert set(table(path / "wav.scp")) == {rest.split()[0] for rest in segments.values()}
        ctm = [line.split() for line in (path / "ctm").read_text().splitlines()]
        lines = [line for name in (*names[:4], "ctm") for line in (path / name).read_bytes().splitlines()]
        clips = []
        for key, rest in segments.items():
            start, end = map(float, rest.split()[1:])
            assert abs(end - start - float(durations[key])) < 1e-4
            words = [(row[4], float(row[2]), float(row[3])) for row in ctm if row[0] == key]
            notes = parents.get(key, "").split(), reasons.get(key, "").partition(" ")[0]
            raw = [line for line in lines if line.split()[0].decode() == key]
            clips.append(Clip(key, start, round(end - start, 6), texts[key], speakers[key], words, *notes, raw))
        return clips

    def content(self, path):
        return {file.name: file.read_bytes() for file in path.iterdir()}


def write_tables(folder, tables):
    folder.mkdir()
    for name, lines in tables.items():
        (folder / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return folder


def table(path):
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return dict((*line.split(None, 1), "")[:2] for line in lines)


def wav_bytes(samples, rate=RATE, **options):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, **{"format": "WAV", **options})
    return file.getvalue()


def audio_dataset(rows):
    import datasets

    return datasets.Dataset.from_list(rows).cast_column("audio", datasets.Audio(decode=False))


class Datasets:
    def write(self, folder, clips, path="talk.wav"):
        samples, rate = soundfile.read(folder / path, dtype="int16")
        return audio_dataset(
            [
                {"id": c.id, "text": c.text, "speaker_id": c.speaker, "words": word_dicts(c), "meeting_id": "talk"}
                | {"begin_time": float(c.start), "end_time": c.start + float(c.seconds)}
                | {
                    "audio": {
                        "bytes": wav_bytes(
                            samples[round(c.start * rate) : round((c.start + c.seconds) * rate)], rate, format="FLAC"
                        ),
                        "path": None,
                    }
                }
                for c in clips
            ]
        )

    def fix(self, source, folder, name, **options):
        fixed = preflight.fix_dataset(source, progress=False, **options)
        assert fixed.dataset.features == {k: v for k, v in source.features.items() if "preflight" not in k}
        self.parents = {fixed.dataset[row]["id"]: [source[n]["id"] for n in own] for row, own in fixed.parents.items()}
        return fixed.ledger, fixed.dataset, fixed.set_aside

    def read(self, dataset):
        clips = []
        for row in dataset:
            samples, rate = soundfile.read(io.BytesIO(row["audio"]["bytes"]), dtype="int16")
            assert abs(row["end_time"] - row["begin_time"] - len(samples) / rate) < 1e-3
            facts = row["id"], row["begin_time"], len(samples) / rate, row["text"], row["speaker_id"]
            notes = getattr(self, "parents", {}).get(row["id"], []), row.get("preflight_reason", "")
            clips.append(Clip(*facts, from_dicts(row["words"]), *notes, row, samples))
        return clips

    def content(self, dataset):
        return dataset.to_list()
