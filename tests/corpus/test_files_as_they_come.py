"""Untidy files give the clean file's result; broken ones give one message with file and line."""

import gzip
import json
import random
import subprocess
import sys

import pytest
from builders import cut_dict, spoken, write
from lhotse import CutSet

import preflight
from preflight.corpus import lines

CUTS = [*spoken([1.5, 2.0, 3.25]), cut_dict("é", 4.0, "naïve 語\u2028text and so on")]
CLEAN = "".join(json.dumps(cut, ensure_ascii=False) + "\n" for cut in CUTS).encode()


def changed(**fields):
    return "".join(json.dumps(cut | fields) + "\n" for cut in CUTS).encode()


UNTIDY = {
    "bom.jsonl": b"\xef\xbb\xbf" + CLEAN,
    "crlf.jsonl": CLEAN.replace(b"\n", b"\r\n"),
    "cr.jsonl": CLEAN.replace(b"\n", b"\r"),
    "blank.jsonl": b"\n" + CLEAN.replace(b"\n", b"\n  \n"),
    "unfinished.jsonl": CLEAN[:-1],
    "members.jsonl.gz": gzip.compress(CLEAN[:100]) + gzip.compress(CLEAN[100:]),
    "padded.jsonl.gz": gzip.compress(CLEAN) + bytes(64),
    "UPPER.JSONL.GZ": gzip.compress(CLEAN),
    "lines.json": CLEAN,
    "unpacked.jsonl.gz": CLEAN,
    "packed.jsonl": gzip.compress(CLEAN),
    "copy.jsonl.bak": CLEAN,
    "unknown.jsonl": changed(speaker_note="x"),
    "null.jsonl": changed(recording=None),
    "points.jsonl": CLEAN.replace(b"16000", b"16000.0"),
    "nan.jsonl": changed(custom={"score": float("nan")}),
    "surrogate.jsonl": changed(custom={"odd": "\ud800"}),
    "my données (1).jsonl": CLEAN,
    "array.json": json.dumps(CUTS, indent=2).encode(),
    "flow.yml": json.dumps(CUTS).encode(),
}


def lhotse_reads(path):
    try:
        return len(list(CutSet.from_file(path))) == len(CUTS)
    except Exception:
        return False


@pytest.mark.parametrize("name", UNTIDY)
def test_untidy_file_gives_the_clean_result_and_says_if_lhotse_refuses(tmp_path, name):
    path = tmp_path / name
    path.write_bytes(UNTIDY[name])
    corpus = preflight.scan(path)
    assert list(corpus.ids) == [cut["id"] for cut in CUTS]
    assert corpus.seconds.tolist() == [cut["duration"] for cut in CUTS]
    assert corpus.tokens.tolist() == [len(cut["supervisions"][0]["text"]) for cut in CUTS]
    assert [finding.kind for finding in corpus.findings] == ([] if lhotse_reads(path) else ["lhotse_refuses"])


def with_third(line):
    rows = CLEAN.split(b"\n")
    rows[2] = line if isinstance(line, bytes) else json.dumps(line).encode()
    return b"\n".join(rows)


PACKED = gzip.compress(CLEAN)
BROKEN = {
    "text.jsonl": (
        with_third(CUTS[2] | {"duration": "n/a"}),
        'line 3 (cut "cut-2"): duration is "n/a", expected seconds',
    ),
    "missing.jsonl": (with_third({"id": "x", "type": "MonoCut"}), 'line 3 (cut "x"): duration is missing'),
    "type.jsonl": (with_third(CUTS[2] | {"type": "Clip"}), "line 3"),
    "tracks.jsonl": (with_third({"id": "x", "type": "MixedCut", "tracks": []}), "at least one track"),
    "half.jsonl": (CLEAN[:-30], "line 4: not valid JSON"),
    "joined.jsonl": (CLEAN.replace(b"\n", b"", 1), "line 1: not valid JSON"),
    "latin.jsonl": (
        with_third(json.dumps(CUTS[2] | {"custom": "é"}, ensure_ascii=False).encode("latin-1")),
        "line 3: not valid UTF-8",
    ),
    "wide.jsonl": (CLEAN.decode().encode("utf-16"), "line 1: not valid UTF-8"),
    "number.jsonl": (with_third(b"7"), "line 3: expected a cut"),
    "deep.jsonl": (with_third(b'{"id": "x", "custom": ' + b"[" * 200_000), "line 3: values are nested past the limit"),
    "empty.jsonl": (b"", "line 1: it holds no cuts"),
    "cut-short.jsonl.gz": (PACKED[:-20], "truncated"),
    "no-trailer.jsonl.gz": (PACKED[:-8], "truncated"),
    "checksum.jsonl.gz": (PACKED[:-8] + bytes(4) + PACKED[-4:], "damaged"),
    "garbage.jsonl.gz": (PACKED + b"garbage" * 3, "damaged"),
    "array.json": (
        json.dumps([CUTS[0], CUTS[1] | {"duration": "x"}], indent=0).encode(),
        '(cut "cut-1"): duration is "x"',
    ),
    "open.json": (json.dumps(CUTS).encode()[:-1], "truncated"),
    "bad.yaml": (b"- id: a\n  duration: [1\n- id: b\n", "line 3: not valid YAML"),
    "deep.yaml": (b"- " + b"[" * 100_000, "nest"),
    "aliases.yaml": (
        b"- &a0 [x, x]\n" + b"".join(b"- &a%d [*a%d, *a%d]\n" % (n + 1, n, n) for n in range(40)),
        "aliases expand",
    ),
}


@pytest.mark.parametrize("name", BROKEN)
def test_broken_file_gives_one_message(tmp_path, cli, name):
    content, expected = BROKEN[name]
    (tmp_path / name).write_bytes(content)
    result = cli("scan", tmp_path / name)
    assert result.exit_code == 2
    assert result.output.startswith(f"Error: {tmp_path / name}, line ")
    assert expected in result.output and result.output.count("\n") == 1


def test_the_line_number_counts_earlier_blocks(tmp_path):
    cuts = spoken([5.0] * 12_000)
    cuts[11_000]["duration"] = "?"
    path = write(tmp_path / "c.jsonl", cuts)
    for source in (path, [path] * 8):
        with pytest.raises(preflight.InputError, match="c.jsonl, line 11001 "):
            preflight.scan(source)


def test_an_invalid_duration_is_named_with_its_line(tmp_path, cli):
    path = tmp_path / "c.jsonl"
    path.write_bytes(b"\n" + with_third(CUTS[2] | {"duration": -1}))
    assert f"{path}, line 4" in cli("scan", path).words


def test_a_gzip_truncated_anywhere_is_never_a_smaller_corpus(tmp_path):
    packed = gzip.compress(write(tmp_path / "c.jsonl", spoken([5.0] * 5000)).read_bytes())
    for length in [1, 5, *random.Random(0).sample(range(len(packed)), 25), len(packed) - 1]:
        (tmp_path / "c.jsonl.gz").write_bytes(packed[:length])
        with pytest.raises(preflight.InputError, match="truncated|damaged"):
            preflight.scan(tmp_path / "c.jsonl.gz")


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's address-space limit")
def test_an_endless_line_is_refused_under_a_memory_cap(tmp_path):
    path = tmp_path / "bomb.jsonl.gz"
    path.write_bytes(gzip.compress(b'{"id": "' + b"a" * lines.BLOCK_BYTES) + gzip.compress(b"a" * (1 << 24)) * 256)
    capped = (
        "import resource as r; r.setrlimit(r.RLIMIT_AS, (1 << 30, 1 << 30)); from preflight.cli import main; main()"
    )
    result = subprocess.run([sys.executable, "-c", capped, "scan", path], capture_output=True, text=True)
    assert result.returncode == 2 and "line 1: the line is over the limit of 64 MiB" in result.stderr


def test_commands_and_urls_are_never_opened(tmp_path, cli):
    assert "runs no command" in cli("scan", f"pipe:touch {tmp_path}/ran.jsonl").output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["members.jsonl.gz", "crlf.jsonl", "array.json", "block.yaml"])
def test_fuzzed_manifests_are_read_or_refused(tmp_path, name):
    import yaml

    from preflight.corpus.summary import summarize

    content = UNTIDY.get(name) or yaml.safe_dump(CUTS).encode()
    inserts = [b"", b"null", b"-", b"1e999", b"NaN", b"[]", b"{}", b'"', b"\n", b"\xff", b"9" * 30, b"true", b"0"]
    generator, outcomes = random.Random(name), set()
    for _ in range(400):
        start = generator.randrange(len(content))
        if generator.random() < 0.5:  # replace a whole value
            start = content.find(b": ", start) + 2
            end = min(content.find(mark, start) % len(content) for mark in (b",", b"\n"))
        else:
            end = start + generator.randrange(4)
        (tmp_path / name).write_bytes(content[:start] + generator.choice(inserts) + content[end:])
        try:
            corpus = preflight.scan(tmp_path / name)
            outcomes.add(summarize(corpus).cuts >= 1 and corpus.findings is not None)
        except preflight.InputError as error:
            outcomes.add(name in str(error) and "refused")
    assert outcomes == {True, "refused"}
