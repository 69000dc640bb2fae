"""Every rule under "What always holds", for NeMo manifests, Kaldi folders and datasets; then what is each one's own."""

import io
import json
import os
import re
import shutil
import stat
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from fix_formats import (
    RATE,
    Datasets,
    Kaldi,
    Nemo,
    audio_dataset,
    clip,
    part,
    random_clips,
    table,
    talk,
    wav_bytes,
    word_dicts,
    write_tables,
)
from fix_manifests import LIMITS
from lhotse import CutSet, load_kaldi_data_dir
from places import ROOT

import preflight
from preflight import InputError
from preflight.repair import pieces
from preflight.repair.ledger import Unbalanced

CLIPS = [
    clip("a", 0, 5),
    clip("b", 6, 30, timed=True),
    clip("c", 40, 0.6),
    clip("d", 40.7, 0.6, timed=True),
    clip("e", 50, 25),
]


@pytest.fixture(params=[Nemo, Kaldi, Datasets])
def form(request):
    if request.param is Datasets:
        pytest.importorskip("datasets")
    return request.param()


@pytest.fixture(params=[Nemo, Kaldi])
def on_disk(request):
    return request.param()


def prepared(folder, form, clips=CLIPS):
    talk(folder, clips)
    return form.write(folder, clips)


@pytest.mark.parametrize("seed", range(8))
def test_what_always_holds(tmp_path, form, seed):
    clips = random_clips(seed)
    samples, source = talk(tmp_path, clips), form.write(tmp_path, clips)
    before, given = form.content(source), {one.id: one for one in form.read(source)}
    result, output, rest = form.fix(source, tmp_path, "fixed", **LIMITS)
    kept, aside = form.read(output), form.read(rest)
    assert all(1 <= one.seconds <= 20 for one in kept) and all(one.reason for one in aside)

    # The ledger balances, and each word is where its audio is.
    everything = sorted(kept + aside, key=lambda one: one.start)
    words = [word for one in sorted(clips, key=lambda one: one.start) for word in one.text.split()]
    assert [word for one in everything for word in one.text.split()] == words
    assert (result.read.words, result.written.cuts, result.set_aside.cuts) == (len(words), len(kept), len(aside))
    assert result.written.words == sum(len(one.text.split()) for one in kept)
    seconds = sum(one.seconds for one in clips) + result.gap_seconds
    assert sum(one.seconds for one in everything) == pytest.approx(seconds, abs=1e-3)
    times = {word: one.start + start for one in clips for word, start, _ in one.words}
    found = {word: one.start + start for one in everything for word, start, _ in one.words if word in one.text.split()}
    assert found == pytest.approx(times, abs=1e-4)
    assert all(-0.02 <= start <= one.seconds for one in everything for _, start, _ in one.words)
    for one in everything:
        if one.samples is not None and len(one.parents) < 2:
            assert np.array_equal(one.samples, part(samples, one.start, one.seconds))

    # Untouched cuts keep their bytes and their order, and ids link to their parents.
    assert all(one.raw == given[one.id].raw for one in kept if not one.parents)
    for one in [one for one in kept if one.parents]:
        assert one.id.startswith(one.parents[0] + ("-merged" if one.parents[1:] else "-part"))
        assert one.text in " ".join(given[name].text for name in one.parents)
        assert {given[name].speaker for name in one.parents} == {one.speaker}
    places = [min(list(given).index(name) for name in one.parents or [one.id]) for one in kept]
    assert places == sorted(places) and len({one.id for one in everything}) == len(everything)

    # Runs repeat, and the input stays.
    assert form.content(form.fix(source, tmp_path, "twice", **LIMITS)[1]) == form.content(output)
    if kept:
        again, same, _ = form.fix(output, tmp_path, "again", **LIMITS)
        assert again.unchanged.cuts == len(kept) and form.content(same) == form.content(output)
    assert form.content(source) == before


def test_the_same_clips_are_fixed_alike_and_the_rest_can_be_fixed_in_turn(tmp_path, form):
    _, output, rest = form.fix(prepared(tmp_path, form), tmp_path, "fixed", **LIMITS)
    spans = [(one.start, one.seconds) for one in form.read(output)]
    assert spans == [(0, 5), (6, 14.95), (20.95, 15.05), (40, 1.3)]
    assert [(one.id, one.reason) for one in form.read(rest)] == [("s1-e", "no_evidence")]
    result, _, rest = form.fix(rest, tmp_path, "later", max_cut_seconds=30)
    assert result.unchanged.cuts == 1 and not form.read(rest)


def test_a_repair_that_loses_a_word_writes_nothing(tmp_path, form, monkeypatch):
    source, whole = prepared(tmp_path, form), pieces._clip
    before = set(tmp_path.iterdir())
    monkeypatch.setattr(pieces, "_clip", lambda *given: whole(*given) | {"supervisions": []})
    with pytest.raises(Unbalanced):
        form.fix(source, tmp_path, "fixed", **LIMITS)
    assert set(tmp_path.iterdir()) == before


def test_the_input_is_never_overwritten(tmp_path, on_disk):
    source = prepared(tmp_path, on_disk)
    (tmp_path / on_disk.name.format("link")).symlink_to(source)
    for name in ("in", "link"):
        with pytest.raises(InputError, match="never overwritten"):
            on_disk.fix(source, tmp_path, name, **LIMITS)


def test_private_outputs_stay_private(tmp_path, on_disk):
    source = prepared(tmp_path, on_disk)
    outputs = on_disk.fix(source, tmp_path, "fixed", **LIMITS)[1:]
    for path in outputs:
        subprocess.run(["chmod", "-R", "go-rwx", path], check=True)
    on_disk.fix(source, tmp_path, "fixed", **LIMITS)
    assert not [
        file for path in outputs for file in [path, *path.glob("*")] if stat.S_IMODE(file.stat().st_mode) & 0o77
    ]


KILLED_WHILE_WRITING = """
import os, sys
from preflight.cli import main
number = int(sys.argv.pop())
os.fsync = lambda _: os.kill(os.getpid(), number)
main()
"""


@pytest.mark.parametrize("signal", [9, 15])
def test_a_kill_leaves_the_earlier_output(tmp_path, on_disk, signal):
    source = prepared(tmp_path, on_disk)
    output = on_disk.fix(source, tmp_path, "fixed", max_cut_seconds=60)[1]
    before, names = on_disk.content(output), set(tmp_path.iterdir())
    arguments = ["fix", source, "-o", output, "--max-cut-seconds", "20", str(signal)]
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, *arguments], timeout=120).returncode in (-9, 143)
    assert on_disk.content(output) == before
    assert set(tmp_path.iterdir()) - names == (set(tmp_path.glob(".*.part")) if signal == 9 else set())


def fix_rows(folder, rows, output="fixed.json", **options):
    (folder / "in.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    result = preflight.fix(folder / "in.json", folder / output, **{**LIMITS, **options})
    return [[json.loads(line) for line in open(path)] for path in (result.output_path, result.set_aside_path)]  # noqa: SIM115


LONG = CLIPS[1]
ROW = {"audio_filepath": "talk.wav", "duration": 30, "text": LONG.text}


class TestNemo:
    def test_pieces_have_offsets_and_no_rate(self, tmp_path):
        """NeMo reads the whole file for a row without an offset, and cuts short a row with an offset and a rate."""
        kept, _ = fix_rows(tmp_path, [ROW | {"words": word_dicts(LONG), "sample_rate": RATE, "lang": "en"}])
        assert [list(row) for row in kept] == [
            ["audio_filepath", "offset", "duration", "text", "words", "lang", "preflight"]
        ] * 2
        assert [(row["offset"], row["duration"]) for row in kept] == [(0, 14.95), (14.95, 15.05)]

    def test_a_row_that_is_set_aside_keeps_every_key(self, tmp_path):
        rows = [ROW | {"sampling_rate": RATE, "x": None}, ROW | {"duration": None}]
        _, aside = fix_rows(tmp_path, rows)
        assert [row.pop("preflight")["reason"] for row in aside] == [
            "no_evidence",
            "invalid_duration",
        ] and aside == rows

    def test_times_from_the_start_of_the_file_stay_so(self, tmp_path):
        words = [{**word, "start": word["start"] + 100, "end": word["end"] + 100} for word in word_dicts(LONG)]
        kept, _ = fix_rows(tmp_path, [ROW | {"offset": 100, "words": words}])
        assert len(kept) == 2 and [word for row in kept for word in row["words"]] == words

    def test_the_forced_aligners_files_give_word_times(self, tmp_path):
        (tmp_path / "a.ctm").write_text("".join(f"a 1 {s} {d} {word} NA lex NA\n" for word, s, d in LONG.words))
        kept, _ = fix_rows(tmp_path, [ROW | {"words_level_ctm_filepath": "a.ctm", "words_level_ass_filepath": "a.ass"}])
        assert len(kept) == 2 and not any("level" in key for row in kept for key in row)
        assert all([word["word"] for word in row["words"]] == row["text"].split() for row in kept)

    @pytest.mark.parametrize(
        "extra", [{"answer": "Eine Übersetzung"}, {"feature_file": "a.pt"}, {"token_labels": [1, 2]}]
    )
    def test_keys_that_describe_the_whole_clip_are_not_copied(self, tmp_path, extra):
        kept, [aside] = fix_rows(tmp_path, [ROW | {"words": word_dicts(LONG), **extra}])
        assert not kept and aside["preflight"] == {"reason": "undividable_text", "detail": next(iter(extra))}

    def test_another_text_key(self, tmp_path):
        row = {"audio_filepath": "talk.wav", "duration": 30, "target": LONG.text, "words": word_dicts(LONG)}
        kept, _ = fix_rows(tmp_path, [row], text_field="target")
        assert len(kept) == 2 and " ".join(row["target"] for row in kept) == LONG.text

    def test_skipped_rows_stay_as_they_are(self, tmp_path):
        skipped = [ROW | {"_skipme": "noise"}, ROW | {"offset": 40, "duration": 5, "text": "so it is", "_skipme": 1}]
        kept, [aside] = fix_rows(tmp_path, [*skipped, ROW | {"offset": 45, "duration": 0.5, "text": "yes"}])
        assert kept == skipped and aside["text"] == "yes"

    def test_relative_paths_hold_in_another_folder(self, tmp_path):
        talk(tmp_path, CLIPS)
        (tmp_path / "out").mkdir()
        rows = [ROW | {"duration": 5}, ROW | {"duration": 5, "audio_filepath": "elsewhere.wav"}, ROW]
        kept, aside = fix_rows(tmp_path, rows, "out/fixed.json")
        beside = str(tmp_path / "talk.wav")
        assert [row["audio_filepath"] for row in kept + aside] == [beside, "elsewhere.wav", beside]

    def test_shards_are_fixed_into_one_manifest(self, tmp_path):
        for number in range(2):
            (tmp_path / f"m_{number}.json").write_text(
                json.dumps(ROW | {"offset": 0.6 * number, "duration": 0.6, "text": "so"})
            )
        result = preflight.fix(tmp_path / "m__OP_0..1_CL_.json", tmp_path / "fixed.json", **LIMITS)
        assert json.loads((tmp_path / "fixed.json").read_text())["text"] == "so so" and result.read.cuts == 2

    def test_tarred_data_is_refused(self, tmp_path):
        with pytest.raises(InputError, match="tarred dataset"):
            fix_rows(tmp_path, [ROW | {"shard_id": 0}])

    def test_a_bad_line_is_named(self, tmp_path):
        with pytest.raises(InputError, match=r"in.json, line 2.*offset"):
            fix_rows(tmp_path, [ROW, ROW | {"offset": "soon"}])

    @pytest.mark.parametrize("content, message", [("", "holds no cuts"), ("# notes\n{}", "line 1: not valid JSON")])
    def test_a_bad_start_is_not_blamed_on_the_outputs_name(self, tmp_path, content, message):
        (tmp_path / "in.json").write_text(content)
        with pytest.raises(InputError, match=message):
            preflight.fix(tmp_path / "in.json", tmp_path / "out.json", **LIMITS)

    def test_an_offset_that_is_no_number_gives_no_pieces(self, tmp_path):
        kept, [aside] = fix_rows(tmp_path, [ROW | {"offset": float("nan"), "words": word_dicts(LONG)}])
        assert not kept and aside["preflight"] == {"reason": "cannot_split", "detail": "its start is nan"}

    def test_stdin(self, tmp_path):
        source = prepared(tmp_path, Nemo())
        arguments = ["-m", "preflight", "fix", "-", "-o", tmp_path / "piped.json", "--max-cut-seconds", "20"]
        subprocess.run([sys.executable, *arguments], input=source.read_bytes(), check=True)
        assert (tmp_path / "piped.json").read_bytes() == Nemo().fix(source, tmp_path, "x", max_cut_seconds=20)[
            1
        ].read_bytes()


def whole_files(folder, **more):
    """A folder without segments, in which each utterance is a recording."""
    for name, seconds in (("a", 5), ("b", 30)):
        soundfile.write(folder / f"{name}.wav", np.random.default_rng(0).normal(0, 0.1, RATE * seconds), RATE)
    tables = {
        "wav.scp": [f"{name} {folder / name}.wav" for name in "ab"],
        "text": ["a just a few words here", f"b {LONG.text}"],
        "utt2spk": ["a a", "b b"],
        "ctm": [f"b 1 {start} {seconds} {word}" for word, start, seconds in LONG.words],
    }
    return write_tables(folder / "in", tables | more)


class TestKaldi:
    def test_whole_files_get_segments_that_lhotse_reads(self, tmp_path):
        source = whole_files(tmp_path, reco2dur=["a 5", "b 30"], utt2num_samples=["a 40000", "b 240000"], note=["hi"])
        preflight.fix(source, tmp_path / "out", **LIMITS)
        recordings, supervisions, _ = load_kaldi_data_dir(tmp_path / "out", RATE)
        cuts = list(CutSet.from_manifests(recordings, supervisions).trim_to_supervisions())
        assert [(c.recording_id, c.start, c.duration) for c in cuts] == [
            ("a", 0, 5),
            ("b", 0, 14.95),
            ("b", 14.95, 15.05),
        ]
        assert list(table(tmp_path / "out/utt2num_samples").values()) == [str(c.load_audio().size) for c in cuts]
        assert all((tmp_path / "out" / name).read_bytes() == (source / name).read_bytes() for name in ("note", "ctm"))

    @pytest.mark.parametrize("counted", [True, False])
    def test_pieces_hold_exactly_their_parents_features(self, tmp_path, counted):
        kaldiio = pytest.importorskip("kaldiio")
        matrices = {name: np.random.default_rng(0).random((n, 3), np.float32) for name, n in (("a", 498), ("b", 2998))}
        source = whole_files(tmp_path, **({"utt2num_frames": ["a 498", "b 2998"]} if counted else {}))
        kaldiio.save_ark(str(tmp_path / "feats.ark"), matrices, str(source / "feats.scp"))
        preflight.fix(source, tmp_path / "once", max_cut_seconds=20)
        preflight.fix(tmp_path / "once", tmp_path / "out", max_cut_seconds=10)  # ranges of ranges
        _, *parts = kaldiio.load_scp(str(tmp_path / "out/feats.scp")).values()
        assert len(parts) == 4 and np.array_equal(np.concatenate(parts), matrices["b"])
        assert not counted or list(table(tmp_path / "out/utt2num_frames").values())[1:] == [str(len(p)) for p in parts]

    def test_utterances_with_their_own_features_are_not_merged(self, tmp_path):
        source = prepared(tmp_path, Kaldi())
        (source / "feats.scp").write_text("".join(f"{one.id} feats.ark:{n}\n" for n, one in enumerate(CLIPS)))
        result = preflight.fix(source, tmp_path / "out", **LIMITS)
        assert (
            list(table(tmp_path / "out.set-aside/feats.scp")) == ["s1-c", "s1-d", "s1-e"]
            and not result.merged.after.cuts
        )

    def test_other_text_files_follow_the_transcript(self, tmp_path):
        source = prepared(tmp_path, Kaldi())
        (source / "text.uc").write_text("".join(f"{one.id} {one.text.upper()}\n" for one in CLIPS))
        (source / "utt2lang").write_text("".join(f"{one.id} en\n" for one in CLIPS))
        preflight.fix(source, tmp_path / "out", **LIMITS)
        texts = table(tmp_path / "out/text")
        assert len(texts) == 4 and table(tmp_path / "out/text.uc") == {key: text.upper() for key, text in texts.items()}
        assert table(tmp_path / "out/utt2lang") == dict.fromkeys(texts, "en")
        (source / "text.de").write_text("".join(f"{one.id} Ja.\n" for one in CLIPS))
        preflight.fix(source, tmp_path / "out", **LIMITS)
        assert list(table(tmp_path / "out/text.de").values()) == ["Ja.", "Ja. Ja."]
        assert table(tmp_path / "out.set-aside/utt2reason")["s1-b"] == "undividable_text text.de"

    def test_a_folder_with_the_users_own_files_is_not_replaced(self, tmp_path):
        source = prepared(tmp_path, Kaldi())
        shutil.copytree(source, tmp_path / "mine")
        preflight.fix(source, tmp_path / "used", **LIMITS)
        (tmp_path / "used/feats.scp").write_text("computed later\n")
        preflight.fix(source, tmp_path / "edited", **LIMITS)
        (tmp_path / "edited/spk2gender").write_text("s1 m\n")
        for name in ("mine", "used", "edited"):
            with pytest.raises(InputError, match="which fix did not write"):
                preflight.fix(source, tmp_path / name, **LIMITS)
        assert os.path.exists(tmp_path / "used/feats.scp")


class TestDatasets:
    @pytest.fixture(autouse=True)
    def datasets(self):
        return pytest.importorskip("datasets")

    @pytest.mark.parametrize("subtype, channels", [("PCM_24", 2), ("FLOAT", 1)])
    def test_pieces_hold_exactly_their_parents_samples(self, tmp_path, subtype, channels):
        soundfile.write(
            tmp_path / "a.wav", np.random.default_rng(0).normal(0, 0.1, (22050 * 30, channels)), 22050, subtype
        )
        row = {"audio": {"bytes": None, "path": str(tmp_path / "a.wav")}, "sentence": LONG.text, "duration_ms": 30_000}
        fixed = preflight.fix_dataset(audio_dataset([row | {"words": word_dicts(LONG)}]), **LIMITS)
        parts = [soundfile.read(io.BytesIO(piece["audio"]["bytes"]))[0] for piece in fixed.dataset]
        assert np.array_equal(np.concatenate(parts), soundfile.read(tmp_path / "a.wav")[0])
        assert list(fixed.dataset["duration_ms"]) == [14950, 15050] and fixed.parents == {0: [0], 1: [0]}

    def test_a_shuffled_and_formatted_dataset_can_be_saved(self, tmp_path, datasets):
        source = prepared(tmp_path, Datasets()).select([4, 1, 0]).with_format("numpy")
        fixed = preflight.fix_dataset(source, **LIMITS)
        assert fixed.dataset.format["type"] == "numpy" and fixed.parents == {0: [1], 1: [1]}
        assert fixed.dataset._fingerprint == preflight.fix_dataset(source, **LIMITS).dataset._fingerprint
        fixed.dataset.save_to_disk(tmp_path / "saved")
        assert [name[:4] for name in datasets.load_from_disk(tmp_path / "saved")["id"]] == ["s1-b", "s1-b", "s1-a"]

    def test_audio_that_does_not_match_its_row_is_not_cut(self, tmp_path):
        rows = [
            {"bytes": wav_bytes(np.zeros(RATE * 40)), "path": None},
            {"bytes": None, "path": str(tmp_path / "gone.wav")},
        ]
        fixed = preflight.fix_dataset(audio_dataset([{"audio": audio, "duration": 30.0} for audio in rows]), **LIMITS)
        assert len(fixed.dataset) == 0 and list(fixed.set_aside["preflight_reason"]) == ["audio_unreadable"] * 2

    def test_the_manual(self, tmp_path):
        page = (ROOT / "docs" / "fixing.md").read_text(encoding="utf-8")
        scope = {"preflight": preflight, "train": prepared(tmp_path, Datasets(), [clip("a", 0, 45, timed=True)])}
        pytest.importorskip("transformers")
        exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[1], scope)
        assert len(scope["train"]) == 2

    def test_what_cannot_be_fixed_says_why(self, tmp_path, datasets):
        source = prepared(tmp_path, Datasets())
        for dataset, message in [
            (datasets.DatasetDict(train=source), "several splits"),
            (source.to_iterable_dataset(), "without streaming"),
            (datasets.Dataset.from_list([{"input_values": [0.0], "labels": [1]}]), "before its map"),
            (datasets.Dataset.from_list([{"path": "a.wav", "duration": 30.0}]), "cast_column"),
        ]:
            with pytest.raises(InputError, match=message):
                preflight.fix_dataset(dataset, **LIMITS)
