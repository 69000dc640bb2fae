"""Failures that users reported, each with the answer that preflight must give before training."""

import json
import re

import numpy as np
import pytest
import torch
from builders import Cost, MiB, cut_dict, cut_set, indexed, sentence, spoken, write
from lhotse.dataset import DynamicBucketingSampler
from pasting import first_lines, follow, recommended

import preflight
from preflight.memory.profile import Device, Holder

GiB = 1024 * MiB
# About Zipformer's in fp16, by the CPU traces.
ZIPFORMER = Cost(resident=755 * MiB, optimizer=830 * MiB, audio=12e6, attention=1e5, text=0, lattice=2e3)
TAMIL_BATCH = [20.22, 19.26, 17.44, 17.16, 16.76, 16.13]


def card(gibibytes, **more):
    return Device(kind="cuda", name="card", total_bytes=int(gibibytes * GiB), context_bytes=500 * MiB, **more)


@pytest.fixture(scope="module")
def tamil(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tamil")
    cuts = spoken([*TAMIL_BATCH, *np.random.default_rng(0).lognormal(1.5, 0.7, 6000).clip(0.3, 40).round(2)])
    cuts.insert(6, cut_dict("sent_97", 162.26, " ".join(["வணக்கம்"] * 18)))
    Cost(**vars(ZIPFORMER) | {"attention": 3e5}).profile(device=card(47.5)).to_file(folder / "profile.json")

    trained = DynamicBucketingSampler(
        indexed(write(folder / "seven.jsonl", cuts[:7])), max_duration=150, duration_bins=[10.0]
    )
    batch = next(iter(trained))
    torch.save({"model": {}, "sampler": trained.state_dict(), "exp_dir": folder}, folder / "checkpoint-4000.pt")
    supervisions = {"text": [cut.supervisions[0].text for cut in batch], "cut": list(batch)}
    supervisions["num_frames"] = torch.tensor([cut.num_frames for cut in batch], dtype=torch.int32)
    torch.save({"inputs": torch.zeros(7, 16226, 80), "supervisions": supervisions}, folder / "batch-1.pt")
    return write(folder / "train.jsonl.gz", cuts), "--profile", folder / "profile.json"


def test_tamil_scan_names_the_cut_and_gives_settings_that_keep_long_and_short_cuts(cli, tamil):
    words = first_lines(cli("scan", *tamil, "--save-plan", tamil[0].parent / "plan.json"))
    assert "sent_97 is 162.3 s long but has only 18 words" in words and "max_duration does not bound" in words
    assert "plan.sampler(cuts)" in words or "c.duration <= " in words
    assert "This leaves out 1 of 6,007 cuts" in cli("scan", *tamil).words
    limited = cli("scan", *tamil, "--min-cut-seconds", 1, "--max-cut-seconds", 20, "--details").words
    assert "preflight fix" in limited and "Merge" in limited and "Split" in limited
    assert "Drop 1 cut whose text does not match" in limited


def test_tamil_check_says_that_max_duration_is_no_bound_and_that_resuming_restores_150(cli, tamil):
    result = cli("check", *tamil, "--max-duration", 100, "--checkpoint", tamil[0].parent / "checkpoint-4000.pt")
    words = first_lines(result)
    assert result.exit_code == 1 and "It is sent_97" in words and "max_duration 150 does not bound this batch" in words
    assert "--max-duration 100 has no effect" in words and "restores max_duration 150" in words
    assert re.search(r"from the start of an epoch.* --max-duration \d+", words)


def test_tamil_the_printed_commands_keep_long_and_short_cuts_with_every_word(cli, tmp_path, monkeypatch):
    """Long cuts with word times, short cuts, and one whose text is far too short."""
    monkeypatch.chdir(tmp_path)
    cuts, long = (
        spoken(np.random.default_rng(0).uniform(0.5, 12, 300).round(2)),
        cut_dict("long", 150.0, sentence(2000)),
    )
    words = long["supervisions"][0]["text"].split()
    step = 150 / len(words)
    long["supervisions"][0]["alignment"] = {
        "word": [[word, n * step, 0.8 * step, None] for n, word in enumerate(words)]
    }
    write(tmp_path / "cuts.jsonl.gz", [*cuts, long, cut_dict("sent_97", 162.26, " ".join(["வணக்கம்"] * 18))])
    Cost().profile(32 * MiB).to_file("profile.json")
    before = recommended(cli, "scan", "cuts.jsonl.gz", "--profile", "profile.json", "--save-plan", "plan.json")
    assert before["causes"][0] == "sent_97 is 162.3 s long but has only 18 words. It does not fit even alone."
    follow([before["left_out"]["remedy"]], cli)
    after = recommended(cli, "scan", "cuts_fixed.jsonl.gz", "--profile", "profile.json")
    assert after["left_out"]["summary"] == "This keeps every cut."
    assert list(preflight.scan("cuts_fixed.set-aside.jsonl.gz").ids) == ["sent_97"]
    assert preflight.scan("cuts_fixed.jsonl.gz").words.sum() == preflight.scan("cuts.jsonl.gz").words.sum() - 18


def test_tamil_explain(cli, tamil):
    words = cli("explain", tamil[0].parent / "batch-1.pt", *tamil[1:], "--max-duration", 100).words
    assert words.startswith("One cut made it large: sent_97 (162.3 s, 18 words)")
    assert "[7, 16226, 80]" in words and "Largest term: attention" in words
    assert "limit in force was not 100" in words and "141.5 or more" in words


def test_xlsr_the_plan_is_from_free_memory_and_names_who_holds_the_rest(cli, tmp_path):
    held = int(26.4 * GiB)
    device = card(31.75, others_bytes=held, holders=(Holder(4242, "python", held),))
    Cost(resident=2500 * MiB, optimizer=GiB // 4, audio=6e7, attention=1e5).profile(device=device).to_file(
        tmp_path / "p.json"
    )
    arguments = ["scan", write(tmp_path / "c.jsonl", spoken(np.linspace(1, 15, 300))), "--profile", tmp_path / "p.json"]
    words = first_lines(cli(*arguments))
    assert "Other processes hold 26.40 GiB of this GPU: python (pid 4242, 26.40 GiB)" in words and "sampler" in words
    assert json.loads(cli(*arguments, "--json").stdout)["plan"]["forecast"]["peak_bytes"] < 4.85 * GiB


def test_xlsr_the_meter_tells_other_processes_from_our_own(monkeypatch):
    from preflight.probing import cuda_meter

    total, reserved, context, held = 32 * GiB, 3 * GiB, 600 * MiB, 27 * GiB
    facts = {"mem_get_info": (total - reserved - context - held, total), "memory_reserved": reserved}
    for name, value in (
        facts | {"get_device_name": "V100", "get_allocator_backend": "native", "get_per_process_memory_fraction": 1.0}
    ).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value, raising=False)
    other = Holder(1, "python", held)
    for listed in (
        [other, Holder(cuda_meter.os.getpid(), "us", reserved + context)],
        [other, Holder(7, "", reserved + context)],
        [],
    ):
        monkeypatch.setattr(cuda_meter, "_processes", lambda device, listed=listed: listed)
        device = cuda_meter.CudaMeter(torch.device("cuda:0"), None).describe()
        assert device.others_bytes + device.context_bytes == held + context
        assert device.others_bytes >= 26.5 * GiB and device.holders == tuple(listed[:1])


@pytest.fixture(scope="module")
def audioset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audioset")
    ZIPFORMER.profile(device=card(40), gradient_bytes=250 * MiB).to_file(folder / "profile.json")
    cuts = [cut_dict(f"clip-{number}", 10.0) for number in range(20_000)]
    return write(folder / "cuts.jsonl.gz", cuts), "--profile", folder / "profile.json"


def test_audioset_gets_a_plan_for_fixed_length_cuts_without_text(cli, audioset):
    result = json.loads(cli("scan", *audioset, "--world-size", 4, "--json").stdout)
    (bucket,) = result["plan"]["buckets"]
    assert result["findings"] == [] and bucket["max_tokens"] == 0
    assert result["plan"]["max_duration"] // 10 == bucket["batch_size"] > 100
    assert "sampler" in first_lines(shown := cli("scan", *audioset, "--details")) and "filter" not in shown.words
    weighted = ["--sampler", "weighted", "--num-samples", 2000, "--max-duration", 1000, "--world-size", 4]
    checked = cli("check", *audioset, *weighted)
    assert checked.exit_code == 0 and "100 × 10.0 s" in checked.words and "up to 90.0%" in checked.words


def test_audioset_batch_size_does_not_explain_its_failure(cli, audioset, tmp_path):
    supervisions = {"audio_event": ["0"] * 99, "num_frames": torch.full((99,), 1000)}
    torch.save({"inputs": torch.zeros(99, 1000, 128), "supervisions": supervisions}, tmp_path / "batch.pt")
    assert cli("explain", tmp_path / "batch.pt", *audioset[1:]).words.startswith(
        "Its size does not explain the failure"
    )
    assert cli("explain", tmp_path / "batch.pt").words.startswith("Nothing in its shape explains the failure")


def test_audioset_a_probe_that_fails_otherwise_is_never_called_oom(cli, audioset, tmp_path):
    (tmp_path / "tagger.py").write_text(
        "import torch, preflight\n"
        "def whiten(shape):\n"
        "    torch.ones(shape.cuts, 1000)\n"
        "    assert shape.cuts < 99\n"
        "def workload():\n"
        "    return preflight.Workload(whiten)\n"
    )
    result = cli("scan", audioset[0], "--cpu", "--model", f"{tmp_path}/tagger.py:workload")
    assert result.exit_code == 2 and "in whiten" in result.output and "AssertionError" in result.output
    assert "out of memory" not in result.output and "OOM" not in result.output


def test_earnings21_names_the_long_cut_with_one_word(cli, shared):
    assert "4361631_367 (55.6 s, 1 word)" in cli("scan", shared / "data/earnings21_cuts.jsonl.gz").words


def test_many_short_cuts_and_long_text_are_terms_of_their_own():
    cuts = cut_set([*spoken([0.3] * 3000), *(cut_dict(f"t{n}", 3.0, sentence(900)) for n in range(200))])
    cost = Cost(text=20_000)
    plan = preflight.run(cuts, cost.workload(), "cpu", "256MiB")
    assert 0.9 < max(map(cost, plan.corners)) / (256 * MiB) <= 1
