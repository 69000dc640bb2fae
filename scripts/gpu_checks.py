"""Every check that needs a GPU, in one call.

    python scripts/gpu_checks.py --manifest cuts.jsonl.gz --tokenizer bpe.model --icefall ICEFALL --out results CHECK...

A check is a module of checks/gpu/ with a function ``check``, and runs in a process of its own. Checks joined by +
share the card. Each writes CHECK.json to the output folder. Without --icefall, Zipformer is left out.
On the paper GPU (tests/paper_gpu), times mean nothing, and nor do values computed on the device.
"""

import argparse
import importlib
import inspect
import json
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CHECKS = sorted(path.stem for path in (ROOT / "checks/gpu").glob("[a-z]*.py"))


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", default=CHECKS, help=f"default: {' '.join(CHECKS)}")
    parser.add_argument("--manifest", default="examples/cuts.jsonl.gz")
    parser.add_argument("--tokenizer", help="a SentencePiece model; Zipformer needs one")
    parser.add_argument("--icefall", help="an icefall checkout, with k2 importable")
    parser.add_argument("--model", help="a built-in model or hf:NAME, in place of each check's own")
    parser.add_argument("--only", default="", help="run only the models whose name holds this text")
    parser.add_argument("--steps", type=int, help="training steps of each run, instead of the check's own number")
    parser.add_argument("--seconds", type=float, default=3600, help="stop each training run after this long")
    parser.add_argument("--device", default="cuda:0", help="cpu rehearses the training checks at a small size")
    parser.add_argument("--out", type=Path, default=Path("gpu-results"))
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    return parser.parse_args()


def run_inside(arguments):
    sys.path.insert(0, str(ROOT))
    check = importlib.import_module(f"checks.gpu.{arguments.inside}").check
    start = time.monotonic()
    result = check(arguments) if inspect.signature(check).parameters else check()
    text = json.dumps({"seconds": round(time.monotonic() - start), **result}, default=str)
    (arguments.out / f"{arguments.inside}.json").write_text(text + "\n")
    print(arguments.inside, text, flush=True)
    return '"error":' in text  # a check goes on past a run that failed


def main():
    arguments = parse_arguments()
    arguments.out.mkdir(parents=True, exist_ok=True)
    if arguments.inside:
        return run_inside(arguments)
    failed = []
    for group in arguments.checks:
        running = {name: subprocess.Popen([sys.executable, *sys.argv, "--inside", name]) for name in group.split("+")}
        failed += [name for name, process in running.items() if process.wait()]
    return f"Failed: {' '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main())
