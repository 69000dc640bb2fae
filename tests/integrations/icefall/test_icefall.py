import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from builders import cut_dict, heavy_tailed, spoken, write
from pasting import words_of

import preflight
from preflight.corpus.tokenizers import FunctionTokenizer, as_tokenizer
from preflight.integrations.icefall.recipe import load_recipe
from preflight.integrations.icefall.text import TextMaker, recipe_tokenizer
from preflight.scripts import import_file


def train(recipe, exp, *flags):
    """In this process. Returns each step's loss and cut ids."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(recipe.parent)
        patch.setattr(sys, "argv", ["train.py", "--exp-dir", exp, *map(str, flags)])
        import_file(recipe / "train.py").main()
    return steps(recipe, exp)


def spawn(recipe, *flags):
    command = [sys.executable, "transducer/train.py", "--world-size", "2", *map(str, flags)]
    return subprocess.run(command, cwd=recipe.parent, capture_output=True, text=True, timeout=600)


def steps(recipe, exp, rank=0):
    return [line.split() for line in (recipe.parent / exp / f"steps-{rank}.txt").read_text().splitlines()]


def scan(cli, recipe, *flags, command="scan", options=()):
    manifest = recipe.parent / "data/fbank/train.jsonl.gz"
    return cli(command, manifest, "--cpu", "--memory", "24MiB", "--model", f"icefall:{recipe}", *options, "--", *flags)


@pytest.mark.parametrize("bucketing", [1, 0])
def test_an_unedited_recipe_gets_a_command_that_runs(cli, recipe, bucketing):
    flags = ["--encoder-dim", 24, "--max-duration", 999, "--bucketing-sampler", bucketing]
    result = json.loads(scan(cli, recipe, *flags, options=["--json"]).stdout)
    plan = result["plan"]
    assert plan["confirmed"] and plan["profile"]["model"]["name"].endswith("transducer")
    assert plan["keep"]["frames"] == {"rate": 100, "offset": 5, "stride": 4, "count_repeats": False}
    assert plan["flags"]["settings"]["sampler"] == ("bucketing" if bucketing else "simple")
    found = {finding["kind"]: finding["ids"] for finding in result["findings"]}
    assert found["too_few_frames"] == ["crammed"] and found["cannot_fit"] == ["lecture"]
    assert not (recipe / "exp").exists()

    words = words_of(result["paste"]["flags"].strip("()"))
    words = words[words.index("python") :]
    assert words[:4] == ["python", "transducer/train.py", "--encoder-dim", "24"] and "999" not in words
    assert len(train(recipe, "exp", *words[2:], "--num-steps", 2)) == 2


def test_the_recipes_flags_reach_the_plan(recipe):
    workload = load_recipe(str(recipe), ["--use-ctc", "1", "--world-size", "4"]).workload()
    assert workload.limits.frames == preflight.FrameRule(offset=13, stride=4, count_repeats=True)
    assert workload.loaders.world_size == 4
    same, other = (
        load_recipe(str(recipe), [flag, "1"]).workload().settings for flag in ("--max-duration", "--use-fp16")
    )
    assert same == load_recipe(str(recipe), []).workload().settings != other


def test_probes_cover_early_and_late_batch_counts_and_validation(recipe):
    loaded, seen = load_recipe(str(recipe), []), set()
    workload = loaded.workload()
    loaded.model.encoder.register_forward_hook(lambda module, *_: seen.add((module.training, module.batch_count)))
    for step in [workload.train_step] * 3 + [workload.eval_step]:
        step(preflight.Shape(2, 1.0, 5))
    assert seen == {(True, 0), (True, 100_000), (False, 100_000)}


def test_a_recipe_that_strips_spaces_still_gets_its_tokens(recipe):
    script, model = recipe / "train.py", recipe / "toy_model.py"
    model.write_text(model.read_text().replace("tokens", "y"))
    stripped = 'y=torch.tensor(sp.encode([text.replace(" ", "") for text in supervisions["text"]]))'
    script.write_text(script.read_text().replace('sp.encode(supervisions["text"], out_type=int)', stripped))
    loaded, seen = load_recipe(str(recipe), []), []
    workload = loaded.workload()
    loaded.model.decoder.register_forward_pre_hook(lambda _, given: seen.append(given[0].shape[1]))
    workload.train_step(preflight.Shape(2, 9.0, 150))
    assert seen[0] >= 150


def test_a_recipe_without_text(recipe):
    script = recipe / "train.py"
    text = script.read_text().replace("model, sp, batch,", "model, batch,")
    script.write_text(
        text.replace('sp.encode(supervisions["text"], out_type=int)', '[[int(e)] for e in supervisions["audio_event"]]')
    )
    workload = load_recipe(str(recipe), []).workload()
    assert workload.tokenizer is None and workload.limits.frames is None
    clips = write(recipe / "clips.jsonl", [cut_dict(str(n), 10.0) for n in range(500)])
    assert preflight.run(clips, workload, "cpu", "24MiB").confirmed


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("def compute_loss(", "def loss_of(", "no function compute_loss"),
        ("model, sp, batch, is_training)", "model, sp, lattice, batch, is_training)", "a step needs lattice"),
        ('batch["supervisions"]\n    with', 'batch["audio"]\n    with', "reads 'audio'"),
    ],
)
def test_a_recipe_that_does_not_match_is_shown_the_ways_in(cli, recipe, old, new, expected):
    script = recipe / "train.py"
    script.write_text(script.read_text().replace(old, new))
    result = scan(cli, recipe)
    assert result.exit_code == 2 and expected in result.output
    assert "preflight.prepare" in result.output and "Traceback" not in result.output


def test_an_import_error_is_shown_as_itself_and_a_bad_flag_as_the_recipe_words_it(cli, recipe):
    assert "unrecognized arguments: --colour" in scan(cli, recipe, "--colour", "1").output
    assert "--bpe-model FILE" in scan(cli, recipe, "--bpe-model", "nowhere/bpe.model").output
    (recipe / "train.py").write_text("import k2_that_is_missing\n")
    result = scan(cli, recipe)
    assert result.exit_code == 2 and "ModuleNotFoundError: No module named 'k2_that_is_missing'" in result.output


def test_made_up_text_has_the_wanted_tokens(bpe_model):
    pieces = as_tokenizer(bpe_model)
    makers = [recipe_tokenizer({"sp": pieces.processor}), (FunctionTokenizer(list), ["<blk>", "你", "好"])]
    for tokenizer, symbols in makers:
        maker = TextMaker(tokenizer, symbols)
        assert [len(tokenizer.encode(maker.of_length(count))) for count in (1, 2, 77, 900)] == [1, 2, 77, 900]


@pytest.mark.parametrize("resumed", [False, True])
def test_training_after_the_check_is_bit_identical(recipe, caplog, resumed):
    caplog.set_level("INFO")
    flags = ["--max-duration", 30]
    if resumed:
        train(recipe, "plain", *flags)
        shutil.copytree(recipe.parent / "plain", recipe.parent / "checked")
        flags += ["--start-batch", 3]
    assert train(recipe, "plain", *flags) == train(recipe, "checked", *flags, "--preflight", "check")
    assert "Safe:" in caplog.text and "Validation is safe" in caplog.text
    assert "lecture" not in caplog.text  # the recipe's own filter removes it


def test_the_check_judges_the_restored_limit(recipe, caplog, cli):
    train(recipe, "exp", "--max-duration", 900)
    with pytest.raises(preflight.UnsafeSettings, match="max_duration 900(?s:.*)--max-duration"):
        train(recipe, "exp", "--max-duration", 30, "--start-batch", 3, "--preflight", "check")
    assert "is 900, not the 30" in caplog.text
    result = cli("check", "--checkpoint", recipe.parent / "exp/checkpoint-3.pt", "--max-duration", 30)
    assert result.exit_code == 1 and "restores max_duration 900" in result.words


def test_the_sampler_resumes_exactly(recipe, caplog, cli):
    flags = ["--preflight", "sampler", "--max-duration", 5000]
    first = train(recipe, "exp", *flags)
    resumed = train(recipe, "exp", *flags, "--start-batch", 3)[6:]
    assert [step[1:] for step in resumed] == [step[1:] for step in first[3:]]
    assert "starts over" not in caplog.text
    assert "holds no sampler limits" in cli("check", "--checkpoint", recipe.parent / "exp/checkpoint-3.pt").words


def test_under_spawn_the_check_changes_nothing(recipe):
    for exp, more in (("plain", []), ("checked", ["--preflight", "check"])):
        result = spawn(recipe, "--exp-dir", exp, "--max-duration", 30, *more)
        assert result.returncode == 0, result.stderr
    for rank in range(2):
        assert steps(recipe, "plain", rank) == steps(recipe, "checked", rank)


def test_under_spawn_one_failing_rank_stops_all(recipe):
    result = spawn(recipe, "--preflight", "sampler", "--failing-rank", 1)
    assert result.returncode and "this rank alone fails" in result.stderr


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_saved_files_run_no_code(cli, tmp_path):
    payload = Payload(tmp_path / "ran")
    supervisions = {"num_frames": torch.tensor([300, 100]), "text": ["a b", "c"], "cut": [payload, payload]}
    torch.save({"inputs": torch.full((2, 300, 80), torch.nan), "supervisions": supervisions}, tmp_path / "batch.pt")
    torch.save({"model": payload, "sampler": None}, tmp_path / "checkpoint.pt")
    explained = cli("explain", tmp_path / "batch.pt").words
    assert "One cut made it large: row 0" in explained and "NaN" in explained
    assert cli("check", "--checkpoint", tmp_path / "checkpoint.pt").exit_code == 0
    assert not (tmp_path / "ran").exists()
    assert "preflight check --checkpoint" in cli("explain", tmp_path / "checkpoint.pt").output
    (tmp_path / "half.pt").write_bytes((tmp_path / "batch.pt").read_bytes()[:900])
    assert "cut short" in cli("explain", tmp_path / "half.pt").output


@pytest.mark.parametrize(
    "keeps",
    [lambda cut: 1 <= cut.duration <= 20, lambda cut: cut.id[-1] != "3", lambda cut: cut.duration < 6],
    ids=["usual", "scattered", "half"],
)
def test_asking_the_filter_about_few_cuts_gives_the_same_worst_batches(tmp_path, monkeypatch, keeps):
    from builders import Cost
    from lhotse import CutSet

    from preflight.corpus.lazy import AnyOrder
    from preflight.integrations.icefall import filtering

    monkeypatch.setattr(filtering, "MIN_STORED_BYTES", 0)
    made, asked = spoken(heavy_tailed(12_000)), []
    first, second = (CutSet.from_file(write(tmp_path / f"{n}.jsonl", made[n::2])) for n in range(2))
    cuts = (first + second).filter(lambda cut: asked.append(cut.id) or keeps(cut))
    settings = preflight.SamplerSettings(max_duration=60, duration_bins=(3.0, 8.0))
    quick = filtering.scan_for_verdict(AnyOrder(cuts), Cost().workload(), settings)
    assert len(asked) < 2400 or len(quick) < 8000
    verdicts = [preflight.check(corpus, Cost().profile(), settings, replay_epochs=0) for corpus in (quick, cuts)]
    assert verdicts[0].corners == verdicts[1].corners and verdicts[0].worst == verdicts[1].worst
