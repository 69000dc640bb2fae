import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from builders import MiB, heavy_tailed, spoken, write

import preflight


def test_torchrun_trains_checkpoints_and_resumes(tmp_path):
    write(tmp_path / "cuts.jsonl", spoken(heavy_tailed(301, longest=30)))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    torchrun += [f"--master_port={20_000 + os.getpid() % 10_000}", Path(__file__).parent / "torchrun_job.py", tmp_path]
    for more in ([], ["resume"]):
        result = subprocess.run([*torchrun, *more], capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stderr
    first, resumed = (
        [json.loads((tmp_path / f"{run}-{rank}.json").read_text()) for rank in (0, 1)] for run in ("first", "resumed")
    )
    assert len(first[0]) == len(first[1]) > 3
    assert sorted(name for steps in first for step in steps for name in step[1:]) == sorted(
        f"cut-{n}" for n in range(301)
    )
    assert resumed == [steps[3:] for steps in first]
    plan = preflight.Plan.from_file(tmp_path / "plan.json")
    assert plan.confirmed and plan.budget.world_size == 2
    assert plan.profile.train.resident_bytes > 4 * MiB  # the tightest rank decides


def test_a_dask_cluster_that_loses_a_worker_gives_the_same_corpus(tmp_path, cli):
    distributed = pytest.importorskip("distributed")
    cuts = spoken(heavy_tailed(12_000))
    paths = [write(tmp_path / f"{n}.jsonl.gz", cuts[n * 1000 : (n + 1) * 1000]) for n in range(12)]
    killed = tmp_path / "killed"

    def words_or_die(text):
        if text == cuts_to_die_on and not killed.exists():
            killed.touch()
            os.kill(os.getpid(), 9)
        return text.split()

    cuts_to_die_on = cuts[6500]["supervisions"][0]["text"]
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options, silence_logs=50) as cluster, distributed.Client(cluster) as client:
        remote = preflight.scan(paths, tokenizer=words_or_die, executor=client.get_executor(pure=False))
        through_cli = cli("scan", *paths, "--dask", cluster.scheduler_address, "--json")
    local = preflight.scan(paths, tokenizer=str.split)
    assert killed.exists() and list(remote.ids) == list(local.ids)
    np.testing.assert_array_equal(remote.tokens, local.tokens)
    np.testing.assert_array_equal(remote.seconds, local.seconds)
    there, here = json.loads(through_cli.stdout), json.loads(cli("scan", *paths, "--json").stdout)
    assert (there["corpus"], there["findings"]) == (here["corpus"], here["findings"])
