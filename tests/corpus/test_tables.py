"""Tables, JSON rows and NeMo's mixes: read rightly however they were saved, or refused with the cause."""

import csv
import gzip
import io
import json
import random
import subprocess
import sys

import pytest
import yaml
from builders import spoken, write

import preflight
from preflight import InputError
from preflight.corpus import lines

TEXTS = ["good morning", 'she said "yes, of course"', "see you"]
SECONDS = [1.5, 12.25, 4.0]
CSV = 'id,duration,text\na,1.5,good morning\nb,12.25,"she said ""yes, of course"""\nc,4,see you\n'
TSV = 'id\tduration\ttext\na\t1.5\tgood morning\nb\t12.25\tshe said "yes, of course"\nc\t4\tsee you\n'


@pytest.fixture
def scan(tmp_path):
    def scanned(content, name="clips.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return preflight.scan(tmp_path / name, **options)

    return scanned


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


SAVED = {
    "semicolons": 'id;duration;text\na;1,5;good morning\nb;12,250;"she said ""yes, of course"""\nc;4;see you\n',
    "quoted decimal commas": CSV.replace("1.5", '"1,5"').replace("12.25", '"12,250"'),
    "bom and capitals": "\ufeff" + CSV.replace("id,duration,text", "ID,DURATION,Text"),
    "title": "Clips, with duration,\n# exported today\n\n" + CSV,
    "sep line": "sep=,\n" + CSV,
    "empty rows": CSV.replace("\n", "\n,,\n\n  \n"),
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "no last newline": CSV[:-1],
    "spaces": CSV.replace(",1", ", 1").replace(',"', ', "').replace(",text", " , text").replace(",see", ", see"),
    "empty columns": CSV.replace("\n", ",,\n"),
    "total": CSV + "Total,17.75,\n",
    "two files joined": CSV.replace("c,4", "\ufeffid,duration,text\nc,4"),
    "line break in a cell": CSV.replace("good morning", '"good\nmorning"'),
    "tabs": TSV,
    "tabs from a spreadsheet": TSV.replace('she said "yes, of course"', '"she said ""yes, of course"""'),
    "tabs and a line break": TSV.replace("good morning", '"good\nmorning"'),
    "bars": TSV.replace("\t", "|"),
    "milliseconds": 'Duration (ms),text\n"1,500",good morning\n"12,250","she said ""yes, of course"""\n4000,see you\n',
    "grouped by points": 'duration_ms;text\n1.500;good morning\n12.250;she said "yes, of course"\n4 000;see you\n',
    "gzip": gzip.compress(CSV.encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_it_is_saved_gives_the_clean_result(scan, name):
    corpus = scan(SAVED[name])
    assert (corpus.seconds.tolist(), corpus.tokens.tolist()) == (SECONDS, list(map(len, TEXTS)))
    assert not corpus.findings


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_whatever_the_csv_module_writes_is_read_back_across_blocks(scan, monkeypatch, delimiter):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 700)
    monkeypatch.setattr(lines, "HEAD_BYTES", 600)
    generator, written = random.Random(delimiter), io.StringIO()
    pieces = ["word ", "é語 ", '"q" ', ", ", "; ", "\t", "| ", "\nnew line ", "#"]
    texts = ["a" + "".join(generator.choices(pieces, k=generator.randrange(5))) + "z" for _ in range(600)]
    rows = [(f"c{row}", row + 0.5, text) for row, text in enumerate(texts)]
    csv.writer(written, delimiter=delimiter, lineterminator="\n").writerows([("id", "duration", "text"), *rows])
    corpus = scan(written.getvalue())
    assert list(zip(corpus.ids, corpus.seconds, corpus.tokens)) == [(*row[:2], len(row[2])) for row in rows]
    with pytest.raises(InputError, match=f'line {written.getvalue().count(chr(10)) + 1}: the length is "soon"'):
        scan(written.getvalue() + delimiter.join(["last", "soon", "text"]))


@pytest.mark.parametrize("delimiter", ",\t")
def test_an_unbalanced_quote_swallows_no_rows(scan, delimiter):
    rows = [("id", "duration", "text"), ("a", "1", '"open'), ("b", "2", "middle"), ("c", "3", 'closed"')]
    corpus = scan("\n".join(map(delimiter.join, rows)))
    assert (corpus.seconds.tolist(), corpus.tokens.tolist()) == ([1, 2, 3], [5, 6, 7])


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (CSV.replace("1.5", '"1,500"'), "a.csv", 'line 2: "1,500" may have decimals or grouped thousands'),
        ("duration_ms\ttext\n900\ta\n1.500\tb\n", "a.tsv", 'line 3: "1.500" may have decimals or grouped'),
        (CSV.replace("good ", "good, "), "a.csv", "line 2: more fields than the header has"),
        (CSV.replace('"""', '""'), "a.csv", "line 3: a quote is opened and not closed"),
        (CSV.replace("duration", "n_frames"), "a.csv", "n_frames could be in .* --duration-field n_frames/16000"),
        (CSV.replace("duration", "size"), "a.csv", r"\(it has id, size, text\). Name it with --duration-field"),
        (CSV.replace("text", "said"), "a.csv", "said may hold the transcripts. Add --text-field said"),
        (CSV.replace("good", "gôod").encode("latin-1"), "a.csv", "line 2: not valid UTF-8"),
        (CSV.encode("utf-16"), "a.csv", "not UTF-8 text"),
        ("path,start,end,text\na.wav,1,2,hi\n", "a.csv", "it has start but no duration"),
        ("audio\tn_frames\ttgt_text\na.zip:1:2\t300\thi\n", "a.tsv", "no file a.zip.* --duration-field n_frames/"),
        ('{"utts": [{"seconds": 1}]}', "a.json", r"no column gives the length of the audio \(it has utts\)"),
        ('{\n "version": 3,\n "utts": []\n}', "a.json", "valid JSON, in a layout that preflight does not know"),
        ("[1, 2]", "a.json", "valid JSON, in a layout that preflight does not know"),
        ("name: my data\n", "a.yaml", "valid YAML, in a layout that preflight does not know"),
        ("just some notes\nand more\n", "a.txt", "not in a layout that preflight knows"),
        (b"PK\3\4", "a.xlsx", "Save the sheet as CSV"),
        ('{"duration": 1, "text": "a"}\n\n{"duration": [], "text": "a"}', "a.jsonl", "line 3: duration is "),
        ('{"audio_filepath": "a", "duration": 1, "answer": "yes"}', "a.json", "Add --text-field answer"),
        ('{"duration": 1, "text": "", "answer": "yes"}', "a.json", "text is empty, and answer may hold"),
        ("root\na.wav\t16000\nb.wav 5\n", "a.tsv", "line 3: expected a path, a tab and a number of samples"),
    ],
)
def test_what_cannot_be_read_is_told_why(scan, content, name, message):
    with pytest.raises(InputError, match=message):
        scan(content, name)


def test_other_columns_can_be_named(scan, tmp_path, cli):
    rows = [{"size": seconds * 8000, "said": text, "text": "x"} for seconds, text in zip(SECONDS, TEXTS)]
    options = {"text_field": "said", "duration_field": "size/8000"}
    table = "size\tsaid\n" + "".join(f"{row['size']}\t{row['said']}\n" for row in rows)
    nemo = json_lines(row | {"audio_filepath": f"{row['size']}.wav"} for row in rows)
    corpora = [scan(table, **options), scan(json_lines(rows), **options), scan(nemo, "nemo.json", **options)]
    for corpus in (*corpora, preflight.scan(rows, **options)):
        assert (corpus.seconds.tolist(), corpus.tokens.tolist()) == (SECONDS, list(map(len, TEXTS)))
    assert not scan(nemo, duration_field="size", text_field="none").has_text
    result = cli("scan", tmp_path / "nemo.json", "--text-field", "said", "--duration-field", "size/8000", "--json")
    summary = json.loads(result.stdout)["corpus"]
    assert (summary["total_seconds"], summary["tokens"]["max"]) == (17.75, 25)
    with pytest.raises(InputError, match="--text-field is 'sad', but it has only size, said"):
        scan(table, text_field="sad", duration_field="size")
    with pytest.raises(InputError, match="do not apply to lhotse cuts"):
        preflight.scan(write(tmp_path / "c.jsonl", spoken([1.0])), text_field="said")


def test_a_dataset_with_text_under_another_name_is_refused_and_one_for_tagging_is_not(tmp_path):
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"duration": SECONDS, "said": TEXTS, "label": ["dog bark"] * 3})
    table.to_parquet(tmp_path / "a.parquet")
    table.save_to_disk(tmp_path / "saved")
    for source in (table, tmp_path / "a.parquet", tmp_path / "saved", table.to_list()):
        with pytest.raises(InputError, match="Add --text-field said"):
            preflight.scan(source)
        columns = preflight.scan(source, text_field="said").sources[0].columns
        assert (columns.names, columns.length, columns.text) == (("duration", "said", "label"), "duration", "said")
    assert not preflight.scan(table.remove_columns("said")).has_text


def test_cuts_that_keep_their_text_in_a_custom_field_are_refused(scan):
    cuts = spoken([1.5, 2.0])
    for (supervision,) in (cut["supervisions"] for cut in cuts):
        supervision["custom"] = {"texts": [supervision.pop("text")]}
    with pytest.raises(InputError, match="custom field texts may hold the transcripts"):
        scan(json_lines(cuts), "cuts.jsonl")
    assert not scan(json_lines(cuts), "cuts.jsonl", text_field="none").has_text
    assert scan(json_lines([*cuts, *spoken([3.0])]), "cuts.jsonl").has_text


def test_a_null_duration_is_a_finding_in_every_format(scan):
    cuts = spoken([1.5, 2.0])
    cuts[1]["duration"] = None
    rows = [{"id": "cut-0", "duration": 1.5, "text": "a"}, {"id": "cut-1", "duration": None, "text": "b"}]
    nemo = [row | {"audio_filepath": row["id"]} for row in rows]
    tables = [f"id,duration,text\ncut-0,1.5,a\ncut-1,{empty},b\n" for empty in ("", "NA", "null")]
    for content, line in [*((json_lines(one), 2) for one in (cuts, rows, nemo)), *((one, 3) for one in tables)]:
        found = scan(content).findings[0]
        assert (found.kind, found.ids) == ("invalid_duration", ("cut-1",))
        assert found.facts["place"].endswith(f"line {line}")


def test_samples_at_an_unknown_rate_are_a_finding_until_the_rate_is_given(scan, tmp_path):
    (tmp_path / "train.wrd").write_text("one\n\n")
    manifest = "/gone\na.wav\t16000\nb.wav\t8000\n"
    corpus = scan(manifest, "train.tsv")
    assert (corpus.seconds.tolist(), corpus.tokens.tolist()) == ([1, 0.5], [3, 0])
    assert "assumed_rate" in [found.kind for found in corpus.findings]
    corpus = scan(manifest, "train.tsv", duration_field="samples/8000")
    assert corpus.seconds.tolist() == [2, 1] and [found.kind for found in corpus.findings] == ["no_text"]
    for labels, message in (("one\n", "it ends before .* line 3"), ("a\nb\nc\n", "it has more lines")):
        (tmp_path / "train.wrd").write_text(labels)
        with pytest.raises(InputError, match=message):
            scan(manifest, "train.tsv")


def test_common_voice_lengths_are_found_in_any_order_by_every_worker(scan, tmp_path):
    count = 90_000
    listed = "".join(f"c{row}.mp3\t{row + 1}\n" for row in reversed(range(count)))
    (tmp_path / "clip_durations.tsv").write_text("clip\tduration[ms]\n" + listed)
    rows = "path\tsentence\n" + "".join(f'c{row}.mp3\t"{"la " * 25}\n' for row in range(0, count, 2))
    assert scan(rows, "train.tsv").seconds.tolist() == [(row + 1) / 1000 for row in range(0, count, 2)]
    with pytest.raises(InputError, match="line 45002: its clip is not in clip_durations.tsv"):
        scan(rows + "gone.mp3\thello\n", "train.tsv")


def test_a_table_on_stdin_loses_no_row():
    table = "duration,text\n" + "1.5,good morning\n" * 100_000
    command = [sys.executable, "-m", "preflight", "scan", "-", "--json"]
    result = subprocess.run(command, input=table.encode(), capture_output=True, check=True)
    assert json.loads(result.stdout)["corpus"]["cuts"] == 100_000


class TestNemoMix:
    @pytest.fixture
    def mix(self, scan, tmp_path):
        for number in range(4):
            rows = [{"audio_filepath": f"{number}-{row}", "duration": 1.0, "answer": "ab"} for row in range(number + 1)]
            (tmp_path / f"m{number}.json").write_text(json_lines(rows))
        return lambda config, **options: scan(yaml.safe_dump(config), "mix.yaml", **options)

    @staticmethod
    def dataset(path, **more):
        return {"type": "nemo", "manifest_filepath": path, **more}

    def test_weights_multiply_through_groups_and_files(self, mix, tmp_path):
        (tmp_path / "inner.yaml").write_text(yaml.safe_dump([self.dataset("m0.json"), self.dataset("m{1..2}.json")]))
        write(tmp_path / "cuts.jsonl", spoken([2.0]))
        members = [
            {"type": "group", "weight": 6, "input_cfg": "inner.yaml"},
            self.dataset([["m3.json", 3], ["m0.json", 1]], weight=2),
            {"type": "lhotse", "cuts_path": "cuts.jsonl", "weight": 2},
        ]
        corpus = mix({"input_cfg": members, "text_field": "answer"})
        assert [source.cuts for source in corpus.sources] == [1, 5, 4, 1, 1]
        assert [source.weight for source in corpus.sources] == pytest.approx([0.3, 0.3, 0.15, 0.05, 0.2])
        assert corpus.tokens.min() == 2

    def test_temperature_evens_the_weights(self, mix):
        members = [self.dataset("m0.json", weight=9), self.dataset(["m1.json", "m2.json"], weight=1)]
        corpus = mix({"input_cfg": members, "reweight_temperature": [0.5]}, text_field="answer")
        assert [(source.cuts, source.weight) for source in corpus.sources] == [(1, 0.75), (5, 0.25)]

    @pytest.mark.parametrize(
        ("config", "message"),
        [
            ([dataset("m0.json", weight=1), dataset("m1.json")], "Give each member a number above 0"),
            ([dataset("m{0..9999999999}.json")], "m4.json: no such file"),
            ([dataset("${root}/m0.json")], "filled in by OmegaConf"),
            ([dataset("m0.json", type="txt")], "type txt is not audio"),
            ([{"type": "group", "input_cfg": "mix.yaml"}], "nested past the limit"),
            ({"input_cfg": [3]}, "not laid out as NeMo's input_cfg"),
            ({"model": {"train_ds": dataset("m0.json")}}, "no input_cfg at its top level"),
        ],
    )
    def test_a_bad_mix_is_explained(self, mix, config, message):
        with pytest.raises(InputError, match=message):
            mix(config)
