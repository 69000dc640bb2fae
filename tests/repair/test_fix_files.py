"""What goes in and comes out: formats, errors, the command, and being killed."""

import codecs
import gzip
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import yaml
from builders import Cost, sentence
from click.testing import CliRunner
from fix_manifests import LIMITS, content, cut, prose, run, write
from lhotse import CutSet, Recording
from msgspec import structs
from places import ROOT

import preflight
from preflight import FrameRule, InputError
from preflight.cli import main
from preflight.planning.keep import Ceiling, KeepRule
from preflight.repair import pieces
from preflight.repair.acoustics import DEFAULT_MODEL
from preflight.repair.ledger import Unbalanced
from preflight.report.repair import REASONS

ITEMS = [cut("fine", 0, 5), cut("long", 10, 30, timed=True), cut("a", 50, 0.6), cut("b", 50.6, 0.6), cut("c", 70, 25)]
LINES = [json.dumps(item).encode() for item in ITEMS]
FLAGS = ["--min-cut-seconds", "1", "--max-cut-seconds", "20"]


def command(folder, *arguments, items=ITEMS):
    source = write(folder / "cuts.jsonl", items)
    return CliRunner().invoke(main, ["fix", str(source), "-o", str(folder / "out.jsonl"), *map(str, arguments)])


def test_untouched_cuts_keep_their_bytes_and_their_order(tmp_path):
    odd = json.dumps(cut("odd", 90, 5, "é\u2028ü", fields={"custom": {"x": float("nan")}}), separators=(" ,", ": "))
    (tmp_path / "in.jsonl").write_bytes(b"\n".join([LINES[0], LINES[1], odd.encode()]))
    lines = content(run(tmp_path, tmp_path / "in.jsonl").result.output_path).split(b"\n")
    assert [lines[0], *lines[3:]] == [LINES[0], odd.encode(), b""]


@pytest.mark.parametrize(
    "name, data",
    [
        ("windows.jsonl", codecs.BOM_UTF8 + b"\r\n".join(LINES) + b"\r\n"),
        ("joined.jsonl", b"".join(codecs.BOM_UTF8 + line + b"\n" for line in LINES)),
        ("blank.jsonl", b"\n" + b"\n \n".join(LINES) + b"\n\n"),
        ("mac.jsonl", b"\r".join(LINES)),
        ("members.jsonl.gz", b"".join(gzip.compress(line + b"\n") for line in LINES)),
        ("array.json", json.dumps(ITEMS, indent=2).encode()),
        ("list.yaml.gz", gzip.compress(yaml.safe_dump(ITEMS, sort_keys=False).encode())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_form_of_a_manifest_gives_the_same_bytes(tmp_path, name, data):
    expected = Path(run(tmp_path, ITEMS).result.output_path).read_bytes()
    (tmp_path / name).write_bytes(data)
    assert Path(run(tmp_path, tmp_path / name).result.output_path).read_bytes() == expected


def test_cutsets_and_stdin(tmp_path):
    expected = run(tmp_path, ITEMS).kept
    lazy = CutSet.from_file(tmp_path / "cuts.jsonl")
    assert run(tmp_path, lazy).kept == run(tmp_path, lazy.to_eager()).kept == expected
    with pytest.raises(InputError, match="repeats for ever"):
        run(tmp_path, lazy.repeat())
    script = (
        "import sys; from preflight.cli import main; main(standalone_mode=False); assert 'torch' not in sys.modules"
    )
    arguments = [sys.executable, "-c", script, "fix", "-", "-o", tmp_path / "piped.jsonl", *FLAGS]
    subprocess.run(arguments, input=b"\n".join(LINES), check=True)
    assert list(CutSet.from_file(tmp_path / "piped.jsonl")) == expected


@pytest.mark.parametrize("seconds", [float("nan"), float("inf"), 0, -3, None])
def test_invalid_durations_are_set_aside(tmp_path, seconds):
    bad = cut("bad", 9, 1, "some words") | {"duration": seconds}
    bad["supervisions"][0]["duration"] = seconds
    result = preflight.fix(write(tmp_path / "in.jsonl", [*ITEMS[:4], bad]), tmp_path / "out.jsonl", **LIMITS)
    [found] = result.reasons
    assert (found.reason, found.examples[0][0], found.size.words) == ("invalid_duration", "bad", 2)
    assert preflight.fix(result.set_aside_path, tmp_path / "again.jsonl", **LIMITS).reasons == result.reasons


@pytest.mark.parametrize(
    "line, message",
    [
        (b'{"id": "x", "dur', "line 3: not valid JSON"),
        (json.dumps(cut("x", 0, "n/a", "hi")).encode(), 'line 3 (cut "x"): duration is "n/a"'),
        (json.dumps(cut("x", "soon", 30)).encode(), 'line 3 (cut "x"): Expected float, got str - at start'),
        (json.dumps(cut("x", "soon", 0.5)).encode(), 'line 3 (cut "x"): Expected float, got str - at start'),
        (json.dumps(cut("x", 0, 30, alignment={"word": [["a", 1]]})).encode(), "line 3 (cut \"x\"): alignment 'word'"),
        (LINES[0].replace(b"w000x", b"\xff"), "line 3: not valid UTF-8"),
    ],
    ids=range(6),
)
def test_a_bad_line_is_named_and_earlier_output_survives(tmp_path, line, message):
    (tmp_path / "in.jsonl").write_bytes(b"\n".join([LINES[0], b"", line, LINES[1]]))
    (tmp_path / "fixed.jsonl.gz").write_bytes(b"earlier")
    with pytest.raises(InputError, match=re.escape(message)):
        run(tmp_path, tmp_path / "in.jsonl")
    assert sorted(os.listdir(tmp_path)) == ["fixed.jsonl.gz", "in.jsonl"]
    assert (tmp_path / "fixed.jsonl.gz").read_bytes() == b"earlier"


def test_truncated_and_empty_files_are_errors(tmp_path):
    (tmp_path / "in.jsonl.gz").write_bytes(gzip.compress(b"\n".join(LINES))[:-20])
    with pytest.raises(InputError, match="truncated"):
        run(tmp_path, tmp_path / "in.jsonl.gz")
    with pytest.raises(InputError, match="holds no cuts"):
        run(tmp_path, [])


def test_the_input_is_never_overwritten(tmp_path):
    source = write(tmp_path / "x.set-aside.jsonl.gz", ITEMS)
    (tmp_path / "soft.jsonl.gz").symlink_to(source)
    os.link(source, tmp_path / "hard.jsonl.gz")
    before = source.read_bytes()
    for name in (source.name, "soft.jsonl.gz", "hard.jsonl.gz", "x.jsonl"):
        for manifest in (source, CutSet.from_file(source), CutSet.from_file(source).filter(bool)):
            with pytest.raises(InputError, match="never overwritten"):
                preflight.fix(manifest, tmp_path / name, **LIMITS)
    assert source.read_bytes() == before


def test_files_of_an_earlier_run_do_not_linger(tmp_path):
    run(tmp_path, ITEMS)
    (tmp_path / "fixed.jsonl.gz.idx").write_bytes(b"offsets")
    assert not run(tmp_path, ITEMS[:1]).aside and not (tmp_path / "fixed.jsonl.gz.idx").exists()


def test_shar_is_refused_with_the_reason(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(16000), 16000)
    (shar := tmp_path / "shar").mkdir()
    CutSet.from_cuts([Recording.from_file(tmp_path / "a.wav").to_cut()]).to_shar(shar, fields={"recording": "wav"})
    shard = shar / "cuts.000000.jsonl.gz"
    (tmp_path / "moved.jsonl.gz").write_bytes(shard.read_bytes())
    for source in (shar, shard, tmp_path / "moved.jsonl.gz", CutSet.from_shar(in_dir=shar)):
        with pytest.raises(InputError, match="Shar"):
            run(tmp_path, source)


def test_a_repair_that_loses_a_word_fails_and_writes_nothing(tmp_path, monkeypatch):
    clip = pieces._clip

    def lossy(*arguments):
        piece = clip(*arguments)
        piece["supervisions"][0]["text"] = piece["supervisions"][0]["text"].partition(" ")[2]
        return piece

    monkeypatch.setattr(pieces, "_clip", lossy)
    with pytest.raises(Unbalanced, match='the text of cut "long" would change'):
        run(tmp_path, ITEMS)
    assert command(tmp_path, *FLAGS).exit_code == 1
    assert os.listdir(tmp_path) == ["cuts.jsonl"]


KILLED_HALFWAY = """
import os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
from preflight.cli import main
from preflight.repair.writing import LineWriter
write, number = LineWriter.write, int(sys.argv.pop())
def write_and_die(self, lines):
    write(self, lines)
    if self.lines > 5000:
        os.kill(os.getpid(), number)
LineWriter.write = write_and_die
main()
"""


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGINT"])
def test_a_kill_halfway_leaves_no_partial_output(tmp_path, name):
    source = write(tmp_path / "cuts.jsonl", [cut(f"c{n}", 0, 5 if n % 50 else 25) for n in range(12_000)])
    (tmp_path / "out.jsonl").write_bytes(b"earlier")
    arguments = ["fix", source, "-o", tmp_path / "out.jsonl", *FLAGS, str(int(getattr(signal, name)))]
    assert subprocess.run([sys.executable, "-c", KILLED_HALFWAY, *arguments], timeout=120).returncode in (-9, 130, 143)
    drafts = list(tmp_path.glob(".*.part"))
    assert any(draft.stat().st_size for draft in drafts) if name == "SIGKILL" else not drafts
    assert sorted(set(tmp_path.iterdir()) - set(drafts)) == [source, tmp_path / "out.jsonl"]
    assert (tmp_path / "out.jsonl").read_bytes() == b"earlier"


WORKER_KILLED = """
import os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
from preflight.cli import main
from preflight.repair import fixer
parent, name = os.getpid(), sys.argv.pop()
work = getattr(fixer, name)
setattr(fixer, name, lambda *given: work(*given) if os.getpid() == parent else os.kill(os.getpid(), 9))
main()
"""


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="there are no workers")
@pytest.mark.parametrize("step", ["judge", "repair_cut"])
def test_a_killed_worker_ends_the_run_with_a_message(tmp_path, step):
    source = write(tmp_path / "cuts.jsonl", [cut(f"c{n}", 0, 5 if n % 50 else 25) for n in range(20_000)])
    arguments = [sys.executable, "-c", WORKER_KILLED, "fix", source, "-o", tmp_path / "out.jsonl", *FLAGS, step]
    done = subprocess.run(arguments, timeout=120, capture_output=True, text=True)
    assert done.returncode == 2 and "process died" in done.stderr and list(tmp_path.iterdir()) == [source]


def test_the_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert command(Path(), *FLAGS).output.splitlines() == [
        "                   cuts         seconds         words",
        "Read                  5           61.20           122",
        "Written               4           36.20            72  out.jsonl",
        "Set aside             1           25.00            50  out.set-aside.jsonl.gz",
        "",
        "1 cut unchanged.",
        "1 cut split into 2 (30.0 s): 1 at timed words.",
        "2 cuts merged into 1, to keep the short ones.",
        "",
        "Set aside:",
        "  1 cut, 25.0 s: too long, and no word times show where to split",
        "      c (25.0 s, 299 tokens)",
        "",
        "To keep up to 25.0 s more, run again with --align.",
    ]
    assert "\x1b" not in command(Path(), *FLAGS, items=[cut("\x1b[2Jx", 0, 30)]).output


def test_json(tmp_path):
    ledger = json.loads(command(tmp_path, *FLAGS, "--json").output)
    assert [ledger[key]["words"] for key in ("read", "written", "set_aside")] == [122, 72, 50]
    assert ledger["limits"] == {"min_cut_seconds": 1, "max_cut_seconds": 20, "max_cut_tokens": None}
    assert [reason["reason"] for reason in ledger["reasons"]] == ["no_evidence"]


@pytest.mark.parametrize(
    "arguments, message",
    [
        ([], "No limits given"),
        (["--max-cut-seconds", "nan"], "--max-cut-seconds is nan"),
        (["--min-cut-seconds", "-1"], "--min-cut-seconds is -1"),
        (["--min-cut-seconds", "30", "--max-cut-seconds", "20"], "Lower --min-cut-seconds"),
        (["--max-cut-tokens", "0"], "--max-cut-tokens is 0"),
        ([*FLAGS, "--gpu", "0"], "Add --align"),
        ([*FLAGS, "-o", "out.json"], "must end in .jsonl"),
        ([*FLAGS, "-o", "nowhere/out.jsonl"], "does not exist"),
        (["--plan", "missing.json"], "missing.json"),
    ],
)
def test_bad_usage(tmp_path, arguments, message):
    done = command(tmp_path, *arguments)
    assert done.exit_code == 2 and message in done.output


def test_a_saved_plan_keeps_every_cut_of_the_output(tmp_path, bpe_model):
    items = [cut(f"c{n}", 40 * n, 2 + n, sentence(14 * (2 + n), n), timed=True) for n in range(36)]
    corpus = preflight.scan(write(tmp_path / "cuts.jsonl", items), tokenizer=bpe_model)
    plan = preflight.plan(corpus, Cost().profile(unit=corpus.token_unit), max_cut_seconds=15)
    plan.to_file(tmp_path / "plan.json")
    assert command(tmp_path, "--plan", tmp_path / "plan.json", items=items).exit_code == 0
    fixed = preflight.scan(tmp_path / "out.jsonl", tokenizer=bpe_model)
    assert plan.keep.allows(fixed.seconds, fixed.tokens, fixed.repeats).all()
    assert fixed.total_seconds == pytest.approx(corpus.total_seconds)
    with pytest.raises(InputError, match="same tokenizer"):
        run(tmp_path, items, plan=plan, tokenizer=str.split)


def test_every_ceiling_and_the_frame_rule_of_a_plan_hold(tmp_path):
    frames = FrameRule(rate=100, offset=13, stride=4, count_repeats=True)
    keep = KeepRule(min_cut_seconds=0.2, ceilings=(Ceiling(8, 200), Ceiling(20, 100)), frames=frames)
    plan = structs.replace(
        preflight.plan(preflight.scan(write(tmp_path / "a.jsonl", ITEMS)), Cost().profile()), keep=keep
    )
    items = [cut("long", 0, 50, timed=True), cut("wordy", 60, 15, timed=True), cut("starved", 80, 4, prose(10))]
    items += [cut("brief", 90, 0.3, "right"), cut("next", 90.3, 3), cut("tiny", 99, 0.25, "a")]
    fixed = run(tmp_path, items, plan=plan)
    assert fixed.reasons == {"starved": "too_many_tokens"}
    assert (fixed.result.split.before.cuts, fixed.result.merged.before.cuts, fixed.kept[-1].id) == (2, 2, "tiny")
    corpus = preflight.scan(fixed.result.output_path)
    assert keep.allows(corpus.seconds, corpus.tokens, corpus.repeats).all()


def test_other_formats_are_refused(tmp_path):
    with pytest.raises(InputError, match="CutSet.from_manifests"):
        run(tmp_path, ITEMS[0]["supervisions"])
    (tmp_path / "audio").mkdir()
    soundfile.write(tmp_path / "audio/a.wav", np.zeros(16000), 16000)
    with pytest.raises(InputError, match="preflight.fix_dataset"):
        run(tmp_path, tmp_path / "audio")


def test_the_manual(tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs" / "fixing.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "train.jsonl.gz", ITEMS)
    code, _ = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(code, {})
    assert capsys.readouterr().out.startswith("no_evidence 1")
    options = [option.opts[0] for option in main.get_command(None, "fix").params[1:]]
    assert all(f"`{name}" in page for name in [*REASONS, *options, DEFAULT_MODEL])
