import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from builders import Cost, cut_dict, heavy_tailed, spoken, write
from places import ROOT

import preflight

MODEL = """
import preflight, builders
print("building")
def workload(device, width=1):
    assert device.type == "cpu"
    return builders.Cost(audio=400_000 * width).workload()
def nothing():
    return 3
"""


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write(tmp_path / "cuts.jsonl.gz", spoken(heavy_tailed(300, longest=30)))
    Path("mine.py").write_text(MODEL)
    Cost().profile().to_file("profile.json")
    return tmp_path


def test_the_stand_in_says_so_first_and_offers_nothing_to_paste(cli, here):
    result = cli("scan", "cuts.jsonl.gz", "--cpu", "--memory", "24MiB", "--save-profile", "tiny.json")
    assert result.stdout.startswith("These figures are for a stand-in") and "largest batch was run" in result.words
    assert "preflight scan cuts.jsonl.gz --cpu --memory 24MiB" in result.words and "--model " in result.words
    for text in (result.stdout, cli("scan", "cuts.jsonl.gz", "--profile", "tiny.json").stdout):
        assert "--max-duration" not in text and "sampler =" not in text


def test_a_named_built_in_model_gets_the_full_report_on_about_one_screen(cli, here):
    result = cli(
        "scan", "cuts.jsonl.gz", "--cpu", "--memory", "24MiB", "--model", "conformer-tiny", "--save-profile", "p.json"
    )
    lines = result.stdout.splitlines()
    assert lines[0].startswith("Plan for conformer-tiny") and "sampler = " in result.stdout
    assert len(lines) <= 50 and max(len(line) for line in lines) <= 80
    assert cli("scan", "cuts.jsonl.gz", "--profile", "p.json", "--model", "conformer-tiny").exit_code == 0
    assert (
        "measured on conformer-tiny, not"
        in cli("scan", "cuts.jsonl.gz", "--profile", "p.json", "--model", "conformer-small").output
    )


@pytest.mark.parametrize("spec", ["mine.py:workload", "mine:workload"])
def test_json_carries_the_plan_and_nothing_else(cli, here, spec):
    result = cli(
        "scan", "cuts.jsonl.gz", "--cpu", "--memory", "256MiB", "--model", spec, "--json", "--save-plan", "plan.json"
    )
    document, saved = json.loads(result.stdout), preflight.Plan.from_file("plan.json")
    assert {"cuts", "total_seconds", "min_seconds", "max_seconds"} <= set(document["corpus"])
    for name in ("min_cut_seconds", "max_cut_seconds", "max_duration", "num_buckets", "drop_last", "confirmed"):
        assert document["plan"][name] == getattr(saved, name) is not None
    assert set(document["plan"]["buckets"][0]) == {"max_seconds", "max_tokens", "batch_size"}


def test_a_config_gives_defaults_and_the_command_line_wins(cli, here):
    Path("run.yaml").write_text(
        "\ufeffcpu: true\r\nmemory: 128MiB\r\nmodel: mine.py:workload\r\nworld-size: 2\r\noptions: {width: 2}\r\n"
    )
    plain, wider = (
        json.loads(cli("scan", "cuts.jsonl.gz", "--config", "run.yaml", "--json", "--memory", "256MiB", *more).stdout)[
            "plan"
        ]
        for more in (["--option", "width=1"], [])
    )
    assert (wider["budget"]["card_bytes"], wider["budget"]["world_size"]) == (256 << 20, 2)
    assert wider["forecast"]["audio_per_step_seconds"] < 0.75 * plain["forecast"]["audio_per_step_seconds"]


@pytest.mark.parametrize("config", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_the_shipped_configs_parse(config):
    from preflight.cli.scan import command

    assert command.make_context("scan", ["cuts.jsonl.gz", "--config", str(config)]).params["model"]


def test_a_model_without_a_device_gives_its_limits(cli, here):
    write(here / "odd.jsonl", [*spoken([3.0] * 5), cut_dict("crammed", 0.5, "ab " * 9)])
    document = json.loads(cli("scan", "odd.jsonl", "--model", "conformer-tiny", "--json").stdout)
    assert document["plan"] is None and document["findings"][0]["kind"] == "too_few_frames"


def test_nothing_fits_exits_1_and_still_shows_the_corpus(cli, here):
    result = cli("scan", "cuts.jsonl.gz", "--profile", "profile.json", "--memory", "9MiB")
    assert result.exit_code == 1 and result.stdout.startswith("Nothing fits") and "300 cuts" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", "No manifest given"),
        ("absent.jsonl", "absent.jsonl: no such file"),
        ("cuts.jsonl.gz --cpu --memory 24", "such as 24GiB"),
        ("cuts.jsonl.gz --cpu --profile profile.json", "only one of"),
        ("cuts.jsonl.gz --save-plan p.json", "needs a memory profile"),
        ("cuts.jsonl.gz --profile cuts.jsonl.gz", "not UTF-8"),
        ("cuts.jsonl.gz --profile profile.json --save-plan cuts.jsonl.gz", "one of the inputs"),
        ("cuts.jsonl.gz --profile profile.json --save-plan no/plan.json", "cannot write"),
        ("cuts.jsonl.gz --profile profile.json --speed-factors 0.9", "changes what is measured"),
        ("cuts.jsonl.gz --profile profile.json --min-cut-seconds 9 --max-cut-seconds 2", "minimum <= maximum"),
        ("cuts.jsonl.gz --tokenizer mine.py", "not a SentencePiece model"),
        ("cuts.jsonl.gz --weights 1,2", "for each of 1 inputs"),
        ("cuts.jsonl.gz --cpu --model conformer", "conformer-tiny"),
        ("cuts.jsonl.gz --cpu --model mine.py:absent", "has no function absent"),
        ("cuts.jsonl.gz --cpu --model mine.py:nothing", "Return preflight.Workload"),
        ("cuts.jsonl.gz --cpu --model mine.py:workload --option depth=2", "are: width"),
        ("cuts.jsonl.gz --cpu -- --use-fp16 1", "for an icefall recipe"),
        ("cuts.jsonl.gz --config typo.yaml", "typo.yaml, line 2: unknown option 'memroy'. Did you mean memory?"),
        ("cuts.jsonl.gz --config value.yaml", "value.yaml, line 1: gpu:"),
    ],
)
def test_bad_usage_gives_one_message(cli, here, arguments, expected):
    Path("typo.yaml").write_text("cpu: true\nmemroy: 1GiB\n")
    Path("value.yaml").write_text("gpu: first\n")
    result = cli("scan", *arguments.split())
    assert result.exit_code == 2 and expected in result.words and "Traceback" not in result.output


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_no_gpu_points_to_cpu_and_profile(cli, here):
    result = cli("scan", "cuts.jsonl.gz", "--gpu", 0)
    assert result.exit_code == 2 and "--cpu" in result.output and "--profile" in result.output


def test_ids_stay_text(cli, here):
    name = "[bold]x[/] \x1b[2J\n$(reboot) :smile:"
    write(here / "odd $(x).jsonl", [*spoken([3.0] * 9), cut_dict(name, 900.0, "so " * 4000)])
    output = cli("scan", "odd $(x).jsonl", "--profile", "profile.json").stdout
    assert "\x1b" not in output and r"[bold]x[/] \x1b[2J\n$(reboot) :smile:" in " ".join(output.split())
    assert "preflight fix 'odd $(x).jsonl'" in output


@pytest.mark.parametrize("arguments", ["--help", "scan cuts.jsonl.gz", "scan cuts.jsonl.gz --profile profile.json"])
def test_light_commands_import_neither_torch_nor_lhotse(here, arguments):
    command = [sys.executable, "-X", "importtime", "-m", "preflight", *arguments.split()]
    imported = {
        line.split()[-1]
        for line in subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    }
    assert "click" in imported and not imported & {"torch", "lhotse", "scipy", "matplotlib", "transformers"}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("sent", "code"), [("SIGINT", 130), ("SIGTERM", 143), ("SIGKILL", -9)])
def test_an_interrupt_leaves_no_file_and_no_process(here, sent, code):
    def members():
        stats = (
            path.read_text().rpartition(")")[2].split() for path in Path("/proc").glob("[0-9]*/stat") if path.exists()
        )
        return [fields for fields in stats if fields[3] == str(process.pid) and fields[0] != "Z"]

    before = sorted(os.listdir())
    command = [sys.executable, "-m", "preflight", "scan", "-", "--profile", "profile.json", "--save-plan", "plan.json"]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731 - a background shell ignores it
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True, preexec_fn=restore
    ) as process:
        process.stdin.write("".join(json.dumps(cut) + "\n" for cut in spoken([5.0] * 12_000)).encode())
        process.stdin.flush()
        (os.killpg if sent == "SIGINT" else os.kill)(process.pid, getattr(signal, sent))
        process.stdin.close()
        assert process.wait(60) == code
        assert b"Traceback" not in process.stderr.read()
    deadline = time.monotonic() + 30
    while members() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not members() and sorted(os.listdir()) == before
