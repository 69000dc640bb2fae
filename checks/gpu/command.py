"""``preflight scan MANIFEST --gpu 0`` exactly as typed, while another process holds most of the card; then training
under its plan."""

import os
import subprocess
import sys
import tempfile
import time

import preflight
from checks.gpu import _runs

HOLD = """
import sys, torch
held = torch.empty(torch.cuda.mem_get_info()[0] - 14 * 2**30, dtype=torch.uint8, device="cuda")
print(flush=True)
sys.stdin.read()
"""


def check(arguments):
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([sys.executable, "-c", HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder,
    ):
        holder.stdout.readline()
        pid = holder.pid
        if _runs.is_emulated():  # there, processes do not see each other
            os.environ["PAPER_GPU_OTHERS_GIB"], pid = "10", 4194000
        path, start = f"{folder}/plan.json", time.monotonic()
        model = arguments.model or "conformer-medium"
        scan = [sys.executable, "-m", "preflight", "scan", arguments.manifest, "--gpu", "0", "--save-plan", path]
        subprocess.run(scan + ["--model", model] * bool(arguments.model), check=True)
        seconds, plan = time.monotonic() - start, preflight.Plan.from_file(path)
        arguments.tokenizer = None
        run = _runs.in_fresh_process(_runs.train_under, arguments, (model, []), path, arguments.steps or 300)
    profile = plan.profile
    assert plan.confirmed and pid in [held.pid for held in plan.budget.holders], profile.device
    return {"scan_seconds": round(seconds), "probe_steps": profile.steps, "probe_ooms": profile.ooms, **run}
