"""What scan and check tell an icefall user: each edit is made, and the printed command is run in a shell."""

import re
from pathlib import Path

import pytest
import torch
from builders import cut_dict, heavy_tailed, indexed, spoken, write
from pasting import follow, recommended, words_of

import preflight

AS_ICEFALL = """    def remove_short_and_long_utt(c):
        return 1.0 <= c.duration <= 8.0

    data = ToyAsrDataModule(args)
    train_cuts = data.cuts("train")
    if not params.num_samples:
        pass
    train_cuts = train_cuts.filter(remove_short_and_long_utt)
    sampler_state_dict = state
    train_dl = data.train_dataloaders(
        train_cuts, sampler_state_dict=sampler_state_dict
    )
    valid_cuts = data.cuts("dev")
    valid_dl = data.valid_dataloaders(valid_cuts)
    if params.start_epoch:
        scan_pessimistic_batches_for_oom(
            model=model,
        )
    next(iter(valid_dl))
"""


@pytest.fixture
def laid_out(recipe, monkeypatch):
    """The miniature recipe, with the lines that icefall's have. The user stands two folders above it."""
    script = recipe / "train.py"
    before, rest = script.read_text().split("    def is_usable(cut):")
    before = before.replace("import preflight\n", "scan_pessimistic_batches_for_oom = dict\n")
    before = before.replace(
        "    return parser", '    parser.add_argument("--start-epoch", type=int, default=1)\n    return parser'
    )
    script.write_text(before + AS_ICEFALL + rest[rest.index("    train_one_epoch(") :])
    monkeypatch.chdir(recipe.parents[1])
    return recipe


def manifest(recipe, name="train"):
    return recipe.parent.relative_to(Path.cwd()) / f"data/fbank/{name}.jsonl.gz"


def rewrite(recipe, cuts, name="train"):
    for cut in cuts:
        cut["features"] |= {"recording_id": cut["id"], "channels": 0}
    path = write(manifest(recipe, name), cuts)
    for index in path.parent.glob(f"{path.name}.*"):
        index.unlink()
    return path


def scan(recipe, *flags, command="scan", options=()):
    model = f"icefall:{recipe.relative_to(Path.cwd())}"
    given = [manifest(recipe), "--dev", manifest(recipe, "dev"), "--cpu", "--memory", "24MiB", "--model", model]
    return [command, *given, *options, "--", "--num-steps", 10_000, *flags]


def trained(recipe, folder="exp"):
    return [cut for line in (recipe / folder / "steps-0.txt").read_text().splitlines() for cut in line.split()[1:]]


def test_the_filter_and_the_flags_train_an_epoch_on_every_kept_cut(cli, laid_out):
    answer = recommended(cli, *scan(laid_out, "--max-duration", 999))
    assert [step["name"] for step in answer["steps"]] == ["filter", "flags"] and "999" not in answer["steps"][1]["code"]
    assert answer["left_out"]["summary"].startswith("This leaves out 2 of 602 cuts")
    follow(answer["steps"])
    assert sorted(trained(laid_out)) == sorted(f"cut-{row}" for row in range(600))


def test_the_edits_for_preflights_sampler_train_an_epoch_on_every_kept_cut(cli, laid_out):
    rewrite(laid_out, spoken([*heavy_tailed(600, longest=6), 35.0, 40.0]))
    answer = recommended(cli, *scan(laid_out))
    steps = answer["steps"] if answer["steps"][0]["name"] == "sampler" else answer["alternative"]["steps"]
    assert steps[0]["name"] == "sampler"
    follow(steps)
    assert len(set(trained(laid_out))) == len(trained(laid_out)) == 602


def test_a_resume_starts_at_the_checkpoints_epoch_and_paths_hold_from_here(cli, laid_out):
    script = laid_out / "train.py"  # icefall's load checkpoints in a function, which preflight skips
    script.write_text(script.read_text().replace("    if params.start_batch:", "    if False:"))
    Path("runs/one").mkdir(parents=True)
    torch.save({"model": {}, "cur_epoch": 5}, "runs/one/checkpoint-4000.pt")
    arguments = scan(laid_out, "--exp-dir", "runs/one", "--start-batch", 4000, "--start-epoch", 2)
    step = recommended(cli, *arguments)["steps"][-1]
    assert "--start-batch" not in step["code"] and "would restore the old --max-duration" in step["text"]
    assert re.findall(r"--start-epoch \d", step["code"]) == ["--start-epoch 5"]
    assert str(Path("runs/one").absolute()) in words_of(step["code"].strip("()"))


def test_audioset_keeps_its_weights_and_gets_no_filter(cli, laid_out):
    script = laid_out / "train.py"
    script.write_text(script.read_text().replace("        pass\n    train_cuts =", "        train_cuts ="))
    rewrite(laid_out, spoken([10.0] * 200))
    manifest(laid_out).with_name("weights.txt").write_text("1e9\n" * 100 + "1e-9\n" * 100)
    answer = recommended(cli, *scan(laid_out, "--num-samples", 60))
    assert "sampling weights" in answer["causes"][-1] and not any("filter" in s["code"] for s in answer["steps"])
    follow(answer["steps"])
    assert len(trained(laid_out)) >= 50 and all(int(re.search(r"\d+", cut)[0]) < 100 for cut in trained(laid_out))


def test_checks_steps_add_to_the_recipes_filter_and_train(cli, laid_out):
    crammed = cut_dict("crammed", 1.0, "x y " * 40)
    indexed(rewrite(laid_out, [*spoken(heavy_tailed(300, longest=19)), crammed]))
    options = ["--min-cut-seconds", 1, "--max-cut-seconds", 8, "--max-duration", 900]
    answer = recommended(cli, *scan(laid_out, command="check", options=options))
    assert answer["state"] == "unsafe"
    follow(answer["steps"])
    seconds = preflight.scan(manifest(laid_out)).seconds
    assert len(trained(laid_out)) == ((seconds >= 1) & (seconds <= 8)).sum() - 1 and "crammed" not in trained(laid_out)
