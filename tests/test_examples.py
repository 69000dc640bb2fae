"""The scripts in examples/ run as they are."""

import os
import re
import subprocess
import sys

import pytest
from places import ROOT


@pytest.mark.parametrize(
    ("script", "result"),
    [("plain_loop.py", r"Epoch 1: 300 clips in \d\d? batches"), ("lightning_module.py", r"\b\d\d steps, dev loss \d")],
)
def test_example(tmp_path, script, result):
    command, no_gpu = [sys.executable, ROOT / "examples" / script], os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=no_gpu)
    assert done.returncode == 0 and re.search(result, done.stdout), done.stdout + done.stderr
    assert "300 cuts are kept and 0 left out" in done.stderr
