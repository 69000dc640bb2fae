"""Every input format gives the same corpus, and says clearly what is wrong with a bad one."""

import csv
import gzip
import json
import re
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from builders import Cost, sentence
from lhotse import CutSet, Recording, RecordingSet, SupervisionSegment, SupervisionSet
from lhotse.kaldi import export_to_kaldi
from places import ROOT

import preflight
from preflight import InputError
from preflight.corpus.formats.datasets import DatasetRows

RATE, COUNT = 16_000, 60
SECONDS = np.random.default_rng(0).lognormal(0.5, 0.7, COUNT).round(2).tolist()
TEXTS = [" ".join(f'{sentence(int(12 * seconds) + 2, row)}, "é"'.split()) for row, seconds in enumerate(SECONDS)]
NAMES = [f"clip{row:03}" for row in range(COUNT)]


def write_lines(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows), "utf-8")
    return path


def write_folder(folder, **files):
    for name, rows in files.items():
        write_lines(folder / name.replace("_scp", ".scp"), rows)
    return folder


def write_audio(path, seconds):
    path.parent.mkdir(exist_ok=True, parents=True)
    soundfile.write(path, np.zeros(round(seconds * RATE), np.int16), RATE)
    return path


class Formats:
    """Each public method writes the same clips in one format, and returns what to scan."""

    def __init__(self, folder):
        self.folder = folder
        suffixes = ["wav", "flac"] * COUNT
        self.paths = [write_audio(folder / "audio" / f"{n}.{x}", s) for n, x, s in zip(NAMES, suffixes, SECONDS)]
        self.recordings = RecordingSet.from_recordings(map(Recording.from_file, self.paths))
        segments = (SupervisionSegment(n, n, 0, s, text=t, speaker=n) for n, s, t in zip(NAMES, SECONDS, TEXTS))
        self.supervisions = SupervisionSet.from_segments(segments)

    def _linked(self, name):
        (self.folder / name).mkdir()
        for path in self.paths:
            (self.folder / name / path.name).symlink_to(path)
        return self.folder / name

    def _table(self, **columns):
        return pytest.importorskip("datasets").Dataset.from_dict({"sentence": TEXTS, **columns})

    def _with_audio(self):
        audio = [{"bytes": path.read_bytes(), "path": path.name} for path in self.paths]
        return self._table(audio=audio).cast_column("audio", sys.modules["datasets"].Audio())

    def _pair(self, suffix):
        paths = [self.folder / f"{name}{suffix}" for name in ("recordings", "supervisions")]
        self.recordings.to_file(paths[0])
        self.supervisions.to_file(paths[1])
        return paths

    def lhotse_lines(self):
        return self._pair(".jsonl.gz")

    def lhotse_arrays(self):
        return self._pair(".json")[::-1]

    def lhotse_yaml(self):
        return self._pair(".yaml")

    def lhotse_objects(self):
        return self.recordings, self.supervisions

    def nemo(self):
        rows = [{"audio_filepath": str(p), "duration": s, "text": t} for p, s, t in zip(self.paths, SECONDS, TEXTS)]
        return write_lines(self.folder / "nemo.json", [*rows, {**rows[0], "_skipme": "too noisy"}])

    def kaldi_segments(self):
        export_to_kaldi(self.recordings, self.supervisions, self.folder / "segmented")
        return self.folder / "segmented"

    def kaldi_headers(self):
        audio, text = ([f"{name} {value}" for name, value in zip(NAMES, values)] for values in (self.paths, TEXTS))
        return write_folder(self.folder / "whole", wav_scp=audio, text=text) / "wav.scp"

    def kaldi_frames(self):
        frames = [f"{name}\t{round(seconds * 100)}" for name, seconds in zip(NAMES, SECONDS)]
        return write_folder(self.folder / "frames", utt2num_frames=frames, text=map("{} {}".format, NAMES, TEXTS))

    def audio_with_text_files(self):
        return write_folder(self._linked("beside"), **{f"{name}.txt": [text] for name, text in zip(NAMES, TEXTS)})

    def audio_as_librispeech(self):
        return write_folder(self._linked("chapter"), **{"1-2.trans.txt": map("{} {}".format, NAMES, TEXTS)})

    def audio_with_csv(self):
        with open(self._linked("csv") / "metadata.csv", "w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file).writerows([("file_name", "transcription"), *zip((p.name for p in self.paths), TEXTS)])
        return self.folder / "csv"

    def audio_with_json_lines(self):
        rows = [{"file_name": f"./{path.name}", "text": text} for path, text in zip(self.paths, TEXTS)]
        return write_lines(self._linked("jsonl") / "metadata.jsonl", rows).parent

    def dataset_with_durations(self):
        return self._table(duration=np.array(SECONDS, np.float32)).shuffle(0).sort("sentence").select(self._unsort())

    def _unsort(self):
        return np.argsort(sorted(range(COUNT), key=lambda row: TEXTS[row].encode())).tolist()

    def dataset_with_audio(self):
        return self._with_audio()

    def dataset_with_paths(self):
        return self._table(path=list(map(str, self.paths)))

    def dataset_with_arrays(self):
        return self._table(audio=[{"array": np.zeros(round(s * 100)), "sampling_rate": 100} for s in SECONDS])

    def dataset_prepared(self):
        return self._table(input_values=[np.zeros(round(seconds * RATE), np.float32) for seconds in SECONDS])

    def dataset_streamed(self):
        return self._with_audio().to_iterable_dataset()

    def dataset_saved(self):
        self._with_audio().save_to_disk(self.folder / "saved", num_shards=3)
        return self.folder / "saved"

    def parquet_file(self):
        self._with_audio().to_parquet(self.folder / "train.parquet")
        return self.folder / "train.parquet"

    def parquet_folder(self):
        table = self._table(duration_ms=[round(seconds * 1000) for seconds in SECONDS])
        (self.folder / "hub" / "data").mkdir(parents=True)
        for shard in range(2):
            table.shard(2, shard, contiguous=True).to_parquet(self.folder / "hub" / "data" / f"train-{shard}.parquet")
        return self.folder / "hub"

    def _rows(self, name, rows, **style):
        (self.folder / name).parent.mkdir(exist_ok=True)
        with open(self.folder / name, "w", encoding="utf-8", newline="") as file:
            csv.writer(file, **style).writerows(rows)
        return self.folder / name

    def speechbrain_csv(self):
        rows = zip(NAMES, SECONDS, (f"$data_root/{name}.flac" for name in NAMES), TEXTS)
        return self._rows("brain.csv", [("ID", "duration", "wav", "wrd"), *rows])

    def speechbrain_json(self):
        rows = {name: {"wav": "a.wav", "length": s, "words": text} for name, s, text in zip(NAMES, SECONDS, TEXTS)}
        return write_lines(self.folder / "brain.json", [json.dumps(rows, indent=2)])

    def spreadsheet(self):
        rows = [(text, str(seconds).replace(".", ","), "") for text, seconds in zip(TEXTS, SECONDS)]
        above = [("\ufeffMy clips, 2026", "", ""), (), ("Transcript", "Duration (s)", "")]
        return self._rows("sheet.csv", [*above, *rows[:9], ("", "", ""), *rows[9:]], delimiter=";")

    def json_lines(self):
        return write_lines(self.folder / "rows.jsonl", self.dictionaries())

    def json_array(self):
        return write_lines(self.folder / "rows.json", [self.dictionaries()])

    def fairseq(self):
        rows = [f"{path.name}\t{round(seconds * RATE)}" for path, seconds in zip(self.paths, SECONDS)]
        letters = [" ".join(text.replace(" ", "|")) + " |" for text in TEXTS]
        files = {"train.tsv": [str(self.paths[0].parent), *rows], "train.ltr": letters}
        return write_folder(self.folder / "fairseq", **files) / "train.tsv"

    def common_voice(self):
        rows = [f"0\t{name}.mp3\t{text}" for name, text in zip(NAMES, TEXTS)]
        lengths = [f"{name}.mp3\t{round(seconds * 1000)}" for name, seconds in zip(NAMES, SECONDS)]
        files = {
            "train.tsv": ["client_id\tpath\tsentence", *rows],
            "clip_durations.tsv": ["clip\tduration[ms]", *lengths],
        }
        return write_folder(self.folder / "voice", **files) / "train.tsv"

    def espnet(self):
        files = {"utt2num_samples": [f"{name} {round(seconds * 8000)}" for name, seconds in zip(NAMES, SECONDS)]}
        files |= {"utt2fs": [f"{name} 8000" for name in NAMES], "wav_scp": [f"{name} a.ark:9" for name in NAMES]}
        return write_folder(self.folder / "espnet", text=map("{} {}".format, NAMES, TEXTS), **files)

    def ljspeech_table(self):
        for name, seconds in zip(NAMES, SECONDS):
            write_audio(self.folder / "lj" / "wavs" / f"{name}.wav", seconds)
        return write_lines(self.folder / "lj" / "metadata.csv", map('{}|"raw|{}'.format, NAMES, TEXTS))

    def ljspeech_folder(self):
        return self.ljspeech_table().parent

    def audio_with_parquet(self):
        self._table(file_name=[path.name for path in self.paths]).to_parquet(self._linked("pq") / "metadata.parquet")
        return self.folder / "pq"

    def nemo_shards(self):
        lines = self.nemo().read_text().splitlines()
        for shard in range(11):
            write_lines(self.folder / f"shard_{shard:02}.json", lines[shard * 6 : shard * 6 + 6])
        return str(self.folder / "shard__OP_00..10_CL_.json")

    def nemo_input_cfg(self):
        lines = ["input_cfg:", "- type: nemo_tarred", f"  manifest_filepath: {self.nemo_shards()}"]
        return write_lines(self.folder / "mix.yaml", lines)

    def dictionaries(self):
        return [{"duration": seconds, "text": text} for seconds, text in zip(SECONDS, TEXTS)]


@pytest.fixture(scope="module")
def formats(tmp_path_factory):
    return Formats(tmp_path_factory.mktemp("formats"))


@pytest.fixture(scope="module")
def expected(formats):
    cuts = CutSet.from_manifests(formats.recordings, formats.supervisions).trim_to_supervisions().to_eager()
    corpus = preflight.scan(cuts)
    return corpus, preflight.plan(corpus, Cost().profile(), "24MiB")


@pytest.mark.parametrize("name", [name for name in vars(Formats) if not name.startswith("_")])
def test_the_same_clips_give_the_same_corpus_and_plan(formats, expected, name):
    corpus = preflight.scan(getattr(formats, name)())
    for column in ("seconds", "tokens", "repeats", "words", "flags"):
        np.testing.assert_array_equal(getattr(corpus, column), getattr(expected[0], column))
    assert [found.kind for found in corpus.findings] == [found.kind for found in expected[0].findings]
    assert preflight.plan(corpus, Cost().profile(), "24MiB") == expected[1]


def test_the_real_nemo_manifest(shared):
    path = shared / "data" / "nemo" / "egyptian_arabic.json.gz"
    rows, corpus = list(map(json.loads, gzip.decompress(path.read_bytes()).splitlines())), preflight.scan(path)
    assert corpus.seconds.tolist() == [row["duration"] for row in rows] and len(corpus) == 2199
    assert corpus.tokens.tolist() == [len(row["text"]) for row in rows]
    assert not corpus.refusals


def test_the_real_kaldi_segments(shared):
    folder = shared / "data" / "kaldi-adi17-dev"
    starts, ends = np.loadtxt(folder / "segments", usecols=(2, 3), unpack=True)
    for corpus in map(preflight.scan, (folder, folder / "segments")):
        np.testing.assert_allclose(corpus.seconds, ends - starts)
        assert len(corpus) == 8955 and not corpus.has_text and not corpus.findings


def test_supervisions_are_cut_as_lhotse_trims_them(formats):
    longest = max(formats.recordings, key=lambda recording: recording.duration)
    spans = {"inside": (0.5, 1.0), "past": (longest.duration - 1, 3.0)}
    segments = [SupervisionSegment(name, longest.id, *span, text="a b") for name, span in spans.items()]
    segments.append(SupervisionSegment("orphan", "gone", 0, 2.0, text="a b"))
    corpus = preflight.scan([formats.recordings, SupervisionSet.from_segments(segments)])
    assert corpus.seconds.tolist() == [1.0, 1.0, 2.0]
    found = {found.kind: found for found in corpus.findings}
    assert found["supervision_outside_cut"].ids == ("past",) and "not listed" in found["lhotse_refuses"].facts["what"]


def test_recordings_passed_as_cuts_are_recognised(formats):
    with pytest.raises(InputError, match="line 1: this is a manifest of recordings.* their supervisions together"):
        preflight.scan(formats.lhotse_lines()[0])


def test_a_command_in_wav_scp_is_never_run(tmp_path):
    folder = write_folder(tmp_path / "data", wav_scp=["", f"a touch {tmp_path}/ran |"], text=["a hello"])
    with pytest.raises(InputError, match=r"wav.scp, line 2: a comes from a command, and preflight runs none.*utt2dur"):
        preflight.scan(folder)
    assert preflight.scan(write_folder(folder, utt2dur=["a 2.5"])).seconds.tolist() == [2.5]
    with pytest.raises(InputError, match="comes from a command"):
        preflight.scan(write_folder(folder, segments=["a a 1 -1"]))
    assert preflight.scan(write_folder(folder, reco2dur=["a 4"])).seconds.tolist() == [3.0]
    assert not (tmp_path / "ran").exists()


NEMO = {"audio_filepath": "a.wav", "duration": 1.5, "text": "hi"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"segments": ["a r 0 1", "b r 0,5 1"]}, 'segments, line 2: found "0,5", expected a number'),
        ({"segments": ["a r 0"]}, "segments, line 1: expected utterance, recording, start and end"),
        ({"segments": ["a r 0 1"], "text": ["a x", "b y"]}, "text, line 2: b is not in segments"),
        ({"segments": ["a r 0 1"], "text": ["a x", "a y"]}, "text, line 2: a differs from line 1"),
        ({"wav_scp": ["a missing.wav"]}, "wav.scp, line 1: there is no file missing.wav"),
        ({"wav_scp": ["a s3://bucket/a.wav"]}, "is a URL, and preflight opens none"),
        ({"a.wav": ["not audio"]}, r"soundfile cannot read .*a.wav \(.*\). Convert or remove"),
        ({"a.m4a": ["not audio"]}, "soundfile cannot read .*a.m4a"),
        ({"a.wav": [], "metadata.csv": ["file_name,text", "a.wav,one, two"]}, "metadata.csv, line 2: more fields"),
        ({"a.wav": [], "metadata.csv": ["clip;text", "a.wav;one"]}, "line 1: expected a header with file_name"),
        ({"a.wav": [], "transcripts.tsv": ["a one"]}, "no clip has a transcript, and .*transcripts.tsv may hold"),
        ({"segments": ["a r 0 1"], "text": []}, "text, line 1: it is empty"),
        ({"segments": ["a r 0 1"], "text.en": ["a x"]}, "text: no such file.* --text-field text.en"),
        ({"a.wav": [], "metadata.jsonl": [{"file_name": "b.wav"}]}, "its metadata names .*b.wav, which is not there"),
        ({"notes.txt": []}, "a folder without Shar's"),
        ({"train-0.parquet": [], "test-0.parquet": []}, "it mixes test and train"),
        ({"dataset_dict.json": []}, "it holds several splits"),
        ({"nemo.json": [NEMO, "", {**NEMO, "duration": "n/a"}]}, 'nemo.json, line 3: duration is "n/a", expected sec'),
        ({"nemo.json": [NEMO, {"audio_filepath": "b"}]}, "line 2: Object missing required field duration"),
        ({"nemo.json": [NEMO, '{"audio_filepath": "b", "dur']}, "line 2: not valid JSON"),
        ({"nemo.json": [{**NEMO, "text": None, "text_filepath": "a.txt"}]}, "line 1: its transcript is in another"),
    ],
)
def test_bad_input_is_located(tmp_path, files, message):
    write_folder(tmp_path, **files)
    with pytest.raises(InputError, match=message):
        preflight.scan(tmp_path / "nemo.json" if "nemo.json" in files else tmp_path)


def test_files_from_windows_read_the_same(tmp_path):
    def saved(name, lines):
        (tmp_path / name).write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
        return tmp_path / name

    saved("text", ["a one\u2028two ", "b"])
    kaldi = preflight.scan(saved("segments", ["a r 0.0 1.5", "b\tr  1.5  4"]))
    rows = [{**NEMO, "text": "one\u2028two"}, {**NEMO, "duration": 2.5, "offset": 1.5, "text": ""}]
    nemo = preflight.scan(saved("nemo.json", [json.dumps(row, ensure_ascii=False) for row in rows]))
    for corpus in (kaldi, nemo):
        assert (corpus.seconds.tolist(), corpus.tokens.tolist()) == ([1.5, 2.5], [7, 0])
        assert [found.kind for found in corpus.findings] == ["no_text"]


def test_an_audio_folder_skips_hidden_files_and_link_loops(tmp_path):
    write_audio(tmp_path / "speaker" / "A.WAV", 1.0)
    (tmp_path / "speaker" / "._A.WAV").write_text("a resource fork")
    (tmp_path / "speaker" / "again").symlink_to(tmp_path)
    corpus = preflight.scan(tmp_path)
    assert corpus.ids.take(np.arange(len(corpus))) == ["speaker/A.WAV"] and corpus.sampling_rates.tolist() == [RATE]


def test_a_stream_is_sampled_and_its_plan_filters_by_tokens_too():
    datasets = pytest.importorskip("datasets")

    def endless():
        while True:
            yield from ({"duration": seconds, "text": text} for seconds, text in zip(SECONDS, TEXTS))

    corpus = preflight.scan(DatasetRows(datasets.IterableDataset.from_generator(endless), sample_rows=100))
    keep = preflight.plan(corpus, Cost().profile()).keep
    assert len(corpus) == 100 and corpus.is_sample and keep.drops_by_tokens
    assert not keep.allows(max(SECONDS) + 1, 1) and not keep.allows(1.0, max(map(len, TEXTS)) + 1)


def test_bad_datasets_are_named(tmp_path):
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"length": [3, 4], "text": ["a", "b"]})
    with pytest.raises(InputError, match="length could be in seconds, samples or frames.*--duration-field length/"):
        preflight.scan(table)
    with pytest.raises(InputError, match="several splits"):
        preflight.scan(datasets.DatasetDict(train=table))
    with pytest.raises(InputError, match="row 0: duration is '0:03', expected a number"):
        preflight.scan(table.add_column("duration", ["0:03", "0:04"]))
    with pytest.raises(InputError, match="cut.parquet: cannot be read"):
        preflight.scan(write_lines(tmp_path / "cut.parquet", ["PAR1"]))
    assert preflight.scan(table.add_column("duration", [1.0, None])).findings[0].ids == ("row 1",)


def test_labels_count_as_they_are_when_there_is_no_text():
    corpus = preflight.scan([{"duration": 1.0, "labels": [4, 4, 5, -100, -100]}, {"duration": 1.0, "labels": [5]}])
    assert (corpus.tokens.tolist(), corpus.repeats.tolist()) == ([5, 1], [1, 0])


def without(modules, *arguments):
    blocked = f"import sys; sys.modules.update(dict.fromkeys({modules.split()!r}))"
    code = f"{blocked}; from preflight.cli import main; main()"
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)


def test_the_core_works_without_the_extras_and_names_them(formats, tmp_path):
    extras = "transformers datasets pyarrow accelerate tokenizers huggingface_hub"
    nemo = formats.nemo()
    assert "60 cuts" in without(f"{extras} torch lhotse", "scan", nemo).stdout
    for arguments, extra in [
        ([write_lines(tmp_path / "a.parquet", [])], "datasets"),
        ([nemo, "--tokenizer", "openai/whisper-tiny"], "transformers"),
        ([nemo, "--model", "hf:openai/whisper-tiny"], "transformers"),
    ]:
        done = without(extras, "scan", *arguments)
        assert done.returncode == 2 and f'pip install ".[{extra}]"' in done.stderr


def test_the_code_in_the_docs_runs(formats):
    names = {"dataset": formats.dataset_with_audio(), "stream": formats.dataset_streamed()}
    names |= {"recordings": formats.recordings, "supervisions": formats.supervisions}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/inputs.md").read_text(), re.S):
        exec(block, names)
    assert len(names["corpus"]) == COUNT
