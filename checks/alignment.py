"""How often ``preflight fix --align`` puts a word in the piece that holds its audio. Needs espeak-ng.

python -m checks.alignment [--model NAME] [--device cuda:0] [--minutes 1 2 5 10]
"""

import argparse
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from lhotse import CutSet
from lhotse.utils import fastcopy

import preflight

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
from fix_speech import placement, sentence, spoken_cut  # noqa: E402

# In turn for each length. Run-on speech has no punctuation and hardly a pause.
STYLES = (
    ("sentences, 8 kHz", {"sampling_rate": 8000}),
    ("run-on, British", {"punctuated": False, "voice": "en-gb"}),
    ("run-on", {"punctuated": False}),
    ("sentences", {}),
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--minutes", type=float, nargs="+", default=[1, 2, 5, 10])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cuts, truth = [], {}
        for number, minutes in enumerate(options.minutes):
            label, style = STYLES[number % len(STYLES)]
            cut, times = spoken_cut(folder, f"speech{number}", 60 * minutes, options.seed + number, **style)
            cuts.append(cut)
            truth[cut.id] = label, cut.duration, times
        # The hard kind of wrong transcript: the same vocabulary, grammar and length.
        rng = random.Random(options.seed + 1000)
        for cut in cuts[:2]:
            text = ""
            while len(text) < len(cut.supervisions[0].text):
                text += f"{sentence(rng)} "
            cuts.append(fastcopy(cut, id=f"wrong-{cut.id}", supervisions=[fastcopy(cut.supervisions[0], text=text)]))

        began = time.perf_counter()
        result = preflight.fix(
            CutSet.from_cuts(cuts),
            folder / "fixed.jsonl",
            min_cut_seconds=1,
            max_cut_seconds=20,
            align=options.model,
            device=options.device,
        )
        elapsed = time.perf_counter() - began
        kept, aside = (list(CutSet.from_jsonl_lazy(path)) for path in (result.output_path, result.set_aside_path))

    everything = []
    for cut_id, (label, seconds, times) in truth.items():
        pieces = [piece for piece in kept + aside if piece.id.startswith(cut_id)]
        placed, clipped = placement(pieces, times, {piece.id for piece in kept})
        everything.append(placed)
        print(
            f"{seconds:6.0f} s, {label:17} {len(pieces):3} pieces; {placed.sum():5} of {len(placed):5} words placed; "
            f"{(clipped > 0.05).sum()} clipped by over 50 ms, the worst by {1000 * clipped.max():.0f} ms"
        )
    for piece in aside:
        print(f"set aside: {piece.id} ({piece.duration:.0f} s): {piece.preflight['detail']}")
    share = np.concatenate(everything).mean()
    wrong_kept = [piece.id for piece in kept if piece.id.startswith("wrong")]
    print(f"{share:.2%} of the words placed; {len(wrong_kept)} pieces kept from wrong transcripts")
    print(f"{result.read.seconds:.0f} s of audio aligned in {elapsed:.0f} s on {options.device}")
    return int(share < 0.99 or bool(wrong_kept))


if __name__ == "__main__":
    sys.exit(main())
