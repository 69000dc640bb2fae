"""Fixes long cuts as a NeMo manifest, and reads the result with both of NeMo's loaders. Needs NeMo.

python -m checks.fix_nemo CUTS    # lhotse cuts with word times; their audio is replaced by a ramp that tells the time
python -m checks.fix_nemo --align facebook/wav2vec2-base-960h    # generated speech without word times; needs espeak-ng
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import soundfile
import torch
from lhotse import CutSet
from nemo.collections.asr.data.audio_to_text import AudioToCharDataset
from nemo.collections.common.data.lhotse import get_lhotse_dataloader_from_config
from omegaconf import OmegaConf

import preflight

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
from fix_speech import spoken_cut  # noqa: E402

RATE, LEAD_SECONDS = 16000, 2  # each clip starts this far into its file


class Cuts(torch.utils.data.Dataset):
    def __getitem__(self, cuts: CutSet) -> list[tuple[str, float, str, np.ndarray]]:
        return [(c.recording.sources[0].source, c.start, c.supervisions[0].text, c.load_audio()[0]) for c in cuts]


def write_audio(path: Path, samples: np.ndarray) -> dict[str, object]:
    soundfile.write(path, np.concatenate([np.zeros(LEAD_SECONDS * RATE, samples.dtype), samples]), RATE)
    return {"audio_filepath": path.name, "offset": LEAD_SECONDS}


def timed_rows(folder: Path, manifest: str) -> tuple[list[dict], dict[str, list]]:
    rows = []
    for cut in CutSet.from_file(manifest):
        [spoken] = cut.supervisions
        words = [
            {"word": word.symbol, "start": round(word.start - cut.start, 3), "end": round(word.end - cut.start, 3)}
            for word in (spoken.alignment or {}).get("word", [])
        ]
        row = write_audio(folder / f"{cut.id}.flac", (np.arange(round(cut.duration * RATE)) % 30_011).astype(np.int16))
        rows.append(row | {"duration": cut.duration, "text": spoken.text, "words": words})
    return rows, {}


def spoken_rows(folder: Path, minutes: list[float]) -> tuple[list[dict], dict[str, list]]:
    """Also the true times of each file's words."""
    rows, truth = [], {}
    for number, length in enumerate(minutes):
        cut, times = spoken_cut(
            folder, f"speech{number}", 60 * length, number, punctuated=not number % 2, sampling_rate=RATE
        )
        row = write_audio(folder / f"{cut.id}.flac", cut.load_audio()[0])
        rows.append(row | {"duration": cut.duration, "text": cut.supervisions[0].text})
        truth[f"{cut.id}.flac"] = times
    return rows, truth


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cuts", nargs="?")
    parser.add_argument("--align", metavar="MODEL")
    parser.add_argument("--minutes", type=float, nargs="+", default=[1, 2, 3])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows, truth = timed_rows(folder, options.cuts) if options.cuts else spoken_rows(folder, options.minutes)
        (folder / "in.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
        limits = {"min_cut_seconds": 1, "max_cut_seconds": 20}
        result = preflight.fix(folder / "in.json", folder / "fixed.json", align=options.align, **limits)
        print(f"read {result.read}\nwritten {result.written}\nset aside {result.set_aside}")

        loaded, wrong_audio = [], 0
        for path in (result.output_path, result.set_aside_path):
            listed = [json.loads(line) for line in Path(path).read_text().splitlines()]
            if not listed:
                continue
            config = {
                "manifest_filepath": path,
                "sample_rate": RATE,
                "batch_size": 8,
                "num_workers": 0,
                "shuffle": False,
            }
            loader = get_lhotse_dataloader_from_config(OmegaConf.create(config), 0, 1, Cuts())
            classic = AudioToCharDataset(path, labels=list("abc"), sample_rate=RATE, parser="base")
            served = [item for batch in loader for item in batch]
            assert len(served) == len(classic) == len(listed)
            for number, (row, (source, start, text, samples)) in enumerate(zip(listed, served)):
                expected, _ = soundfile.read(source, round(row["duration"] * RATE), round(row["offset"] * RATE))
                is_near = abs(int(classic[number][1]) - len(expected)) <= 1  # it rounds down
                wrong_audio += not (is_near and text == row["text"] and np.allclose(samples, expected, atol=1e-6))
                loaded.append((Path(source).name, start - LEAD_SECONDS, len(samples) / RATE, text, path))

    found: dict[str, list] = {}
    for source, start, seconds, text, path in sorted(loaded):
        found.setdefault(source, []).extend((word, start, seconds, path == result.output_path) for word in text.split())
    given = {row["audio_filepath"]: row["text"].split() for row in rows}
    in_order = sum([len(words) for name, words in given.items() if words == [entry[0] for entry in found[name]]])
    placed = Counter(
        is_kept and start <= (begin + end) / 2 <= start + seconds
        for name, times in truth.items()
        for (_, start, seconds, is_kept), (begin, end) in zip(found[name], times)
    )
    print(f"NeMo served {len(loaded)} rows, {wrong_audio} with the wrong audio or text")
    print(f"{in_order:,} of {result.read.words:,} words are there once and in order")
    if truth:
        print(f"{placed[True]:,} are in a kept piece that holds the middle of their audio")
    return int(bool(wrong_audio) or in_order != result.read.words or placed[False] > 0.01 * in_order)


if __name__ == "__main__":
    sys.exit(main())
