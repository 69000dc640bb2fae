"""``preflight scan MANIFEST --gpu 0`` exactly as typed, while another process holds most of the card; then training
under its plan."""

import json
import subprocess
import sys
import tempfile
import time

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
        path, start = f"{folder}/plan.json", time.monotonic()
        scan = [sys.executable, "-m", "preflight", "scan", arguments.manifest, "--gpu", "0", "--save-plan", path]
        subprocess.run(scan, check=True)
        seconds = time.monotonic() - start
        with open(path) as file:
            plan = json.load(file)["plan"]
        arguments.tokenizer = None
        run = _runs.in_fresh_process(_runs.train_under, arguments, ("conformer-medium", []), path, 300)
    profile = plan["profile"]
    assert plan["confirmed"] and holder.pid in [held["pid"] for held in plan["budget"]["holders"]], profile["device"]
    return {"scan_seconds": round(seconds), "probe_steps": profile["steps"], "probe_ooms": profile["ooms"], **run}
