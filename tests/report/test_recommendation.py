"""The one answer that a report opens with, and that what it prints works."""

import json
import re
import shutil
import sys
from pathlib import Path

import lhotse
import numpy as np
import pytest
from builders import Cost, MiB, cut_dict, cut_set, heavy_tailed, indexed, shape_of, spoken, stock_sampler, write
from pasting import first_lines, follow, recommended, words_of
from places import SUPPORT

import preflight
from preflight.cli.fix import command as fix_command
from preflight.integrations import advice_for
from preflight.memory.profile import Device
from preflight.planning.room import filter_for
from preflight.report.invocation import Invocation
from preflight.report.log_text import plan_in_use

COST = Cost()
BROKEN = cut_dict("sent_97", 162.26, "word " * 18)
SCAN = ("scan", "cuts.jsonl", "--profile", "profile.json")
IS_LHOTSE_2 = lhotse.__version__ >= "2"


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write(tmp_path / "cuts.jsonl", [*spoken(heavy_tailed(1500, longest=25)), BROKEN])
    write(tmp_path / "dev.jsonl", [*spoken(heavy_tailed(60, 1, 25)), cut_dict("lecture", 900.0, "word " * 2000)])
    COST.profile().to_file("profile.json")
    return tmp_path


def fits(sampler, memory=256 * MiB):
    batches = list(sampler)
    assert max(COST(shape_of(batch)) for batch in batches) <= memory
    return {cut.id for batch in batches for cut in batch}


def pasted_scope():
    return {"cuts": indexed("cuts.jsonl"), "dev_cuts": indexed("dev.jsonl")}


def test_the_steps_work_as_pasted_even_where_no_plan_was_saved(cli, here):
    steps = recommended(cli, *SCAN, "--dev", "dev.jsonl")["steps"]
    scope = follow(steps, cli, pasted_scope())
    assert len(fits(scope["sampler"])) == 1500 and len(fits(scope["dev_sampler"])) == 60
    assert scope["sampler"].state_dict()


def test_lhotses_own_sampler_works_as_pasted_for_training_and_validation(cli, here):
    paste = json.loads(cli(*SCAN, "--dev", "dev.jsonl", "--json").stdout)["paste"]
    exec(paste["filter"] + "\n" + paste["arguments"], scope := pasted_scope())
    assert len(fits(scope["sampler"])) == 1500 and len(fits(scope["dev_sampler"])) == 60


def test_every_form_begins_with_the_same_words(cli, here):
    result = cli(*SCAN, "--html", "page.html")
    answer = json.loads(cli(*SCAN, "--json").stdout)["recommendation"]
    plan = preflight.plan(preflight.scan("cuts.jsonl"), preflight.Profile.from_file("profile.json"))
    pages = [Path("page.html").read_text().partition("</h1>")[2], plan._repr_html_().partition("</style>")[2]]
    for shown in (result.stdout, plan_in_use(plan), *(re.sub("<.*?>", " ", page) for page in pages)):
        assert " ".join(shown.split()).startswith(f"{answer['verdict']} {answer['causes'][0]}")
    assert answer["causes"][0].startswith("sent_97 is 162.3 s long but has only 18 words")
    assert answer["left_out"]["summary"].startswith("This leaves out 1 of 1,501 cuts")


def test_the_report_is_short_and_in_the_readers_words(cli, here):
    brief, whole = cli(*SCAN, "--dev", "dev.jsonl").stdout, cli(*SCAN, "--dev", "dev.jsonl", "--details").stdout
    assert len(brief.splitlines()) <= 45 and "duration_bins" not in brief and "duration_bins" in whole
    assert max(map(len, whole.splitlines())) <= 80 and "median" in whole
    assert not re.search(r"\b(card|level|envelope|price|budget|corner)s?\b", whole, re.IGNORECASE)


def test_ids_are_shown_whole(cli, here):
    name = "YOU1000000001_" * 15
    write(here / "cuts.jsonl", [*spoken([3.0] * 50), BROKEN | {"id": name}])
    assert name in cli(*SCAN).stdout


@pytest.mark.skipif(not IS_LHOTSE_2, reason="lhotse 1 can checkpoint every sampler")
def test_a_sampler_that_would_die_at_the_first_checkpoint_is_never_recommended(cli, here):
    write(here / "cuts.jsonl", spoken([10.0] * 500))
    answer = recommended(cli, *SCAN)
    assert "first checkpoint" in answer["causes"][0] and answer["steps"][-1]["name"] == "sampler"
    assert "lhotse<2" in answer["alternative"]["steps"][0]["code"]
    cuts = indexed("cuts.jsonl")
    (step,) = recommended(cli, *SCAN)["steps"]
    assert step["name"] == "arguments" and follow([step], scope={"cuts": cuts})["sampler"].state_dict()


def test_advice_that_runs_without_preflight_carries_the_allocator(here):
    device = Device(kind="cuda", name="GPU", total_bytes=512 * MiB, allocator="expandable_segments")
    options = advice_for(preflight.plan(preflight.scan("cuts.jsonl"), COST.profile(device=device))).ranked
    for option in options:
        carries = any("expandable_segments:True" in step.code for step in option.steps)
        assert carries == (option.name != "sampler")
    assert len(options) == 3


def test_on_four_gpus_with_a_small_corpus_it_says_why_flags_are_poor(cli, here):
    write(here / "cuts.jsonl", spoken(np.random.default_rng(0).lognormal(1, 1, 400).clip(0.3, 20).round(2)))
    words = first_lines(cli(*SCAN, "--world-size", 4, "--save-plan", "plan.json"))
    assert re.search(r"Flags alone would give \d+ s .* against \d+ s: on 4 GPUs lhotse merges", words)
    assert "plan.sampler(cuts)" in words


def test_a_tail_of_good_long_cuts_is_kept_with_the_numbers(cli, here):
    write(here / "cuts.jsonl", spoken([*heavy_tailed(3000, longest=15), *np.linspace(60, 110, 6).round(2)]))
    answer = recommended(cli, *SCAN, "--save-plan", "plan.json")
    assert "nearly full (6 cuts over" in answer["causes"][0]
    assert answer["left_out"]["summary"] == "This keeps every cut."
    assert len(fits(follow(answer["steps"], cli, pasted_scope())["sampler"])) == 3006


@pytest.mark.parametrize("seed", range(12))
def test_a_filter_has_room_only_as_far_as_the_settings_stay_safe(seed):
    generator = np.random.default_rng(seed)
    low, high = generator.uniform(0.6, 3), generator.uniform(6, 30)
    cuts = spoken(generator.uniform(low, high, 600).round(2), seed)
    profile = COST.profile(int(generator.choice([64, 256, 4096])) * MiB)
    whole = preflight.plan(preflight.scan(cut_set(cuts)), profile)
    assert filter_for(whole, whole.arguments) is None
    plan = preflight.plan(
        preflight.scan(cut_set([*cuts, cut_dict("nan", float("nan"), "a")])),
        profile,
        max_batch_seconds=[None, 60][seed % 2],
    )
    keep = filter_for(plan, plan.arguments)
    assert keep.min_cut_seconds <= plan.min_cut_seconds and keep.max_cut_seconds >= plan.max_cut_seconds
    if seed % 2 and profile.device.total_bytes > 64 * MiB:
        assert keep.max_cut_seconds > plan.max_cut_seconds
    edges = {keep.min_cut_seconds, keep.max_cut_seconds} - {plan.min_cut_seconds, plan.max_cut_seconds}
    unseen = [cut_dict(f"new-{edge}-{n}", edge, "a" * int(edge * 14)) for edge in edges for n in range(300)]
    mixed = cut_set(generator.permutation([*cuts, *unseen]))
    fits(stock_sampler(mixed, plan.arguments.settings), plan.budget.usable_bytes)


def test_limits_without_a_device_say_what_they_remove_and_how_to_keep_it(cli, here):
    answer = recommended(cli, "scan", "cuts.jsonl", "--max-cut-seconds", 20, "--min-cut-seconds", 1)
    seconds = preflight.scan("cuts.jsonl").seconds
    lost = seconds[(seconds < 1) | (seconds > 20)]
    assert answer["left_out"]["summary"].startswith(
        f"This leaves out {len(lost)} of 1,501 cuts ({lost.sum() / 60:.1f} min"
    )
    follow([answer["left_out"]["remedy"]], cli)
    fixed = preflight.scan("cuts_fixed.jsonl.gz").seconds
    assert fixed.min() >= 1 and fixed.max() <= 20


def test_the_dev_set_gets_the_same_checks_without_a_device(cli, here):
    write(here / "dev.jsonl", [*spoken([3.0] * 9), cut_dict("bare", 3.0, supervisions=[]), cut_dict("blip", 0.01, "a")])
    words = cli("scan", "cuts.jsonl", "--dev", "dev.jsonl", "--model", "conformer-tiny").words
    assert "Dev: 1 cut: no supervision. bare" in words and re.search(r"Dev: 1 cut: shorter than .* blip", words)
    assert words.count("no supervision") == 1


@pytest.mark.parametrize("kind", ["nemo", "kaldi"])
def test_other_toolkits_get_a_batch_sampler_and_a_fix_command(cli, here, kind):
    seconds = [*heavy_tailed(200, longest=25).tolist(), 900.0]
    if kind == "nemo":
        rows = [
            {"audio_filepath": f"{n}.wav", "duration": s, "said": "so " * int(4 * s)} for n, s in enumerate(seconds)
        ]
        given = [write(here / "train.json", rows).name, "--text-field", "said"]
    else:
        (here / "train").mkdir()
        tables = {"wav.scp": "{0} {0}.wav", "utt2dur": "{0} {1}", "text": "{0} {2}"}
        for name, line in tables.items():
            rows = [line.format(f"u{n:03}", s, "so " * int(4 * s)) for n, s in enumerate(seconds)]
            (here / "train" / name).write_text("\n".join(rows) + "\n")
        given = ["train"]
    answer = recommended(cli, "scan", *given, "--profile", "profile.json", "--save-plan", "plan.json")
    assert sorted(row for batch in follow(answer["steps"], cli, {})["batch_sampler"] for row in batch) == [*range(200)]
    words = words_of(answer["left_out"]["remedy"]["code"])
    assert words[:5] == ["preflight", "fix", given[0], "-o", "train_fixed" + ".json" * (kind == "nemo")]
    parsed = fix_command.make_context("fix", words[2:]).params
    assert parsed["align"] and parsed["text_field"] == ("said" if kind == "nemo" else None)


@pytest.mark.parametrize(
    ("folder", "model"),
    [("toy/ASR", "transducer"), ("toy/ASR/transducer", "."), ("toy", "ASR/transducer"), ("toy/ASR/x", None)],
)
def test_the_next_command_names_a_recipe_that_is_near(cli, here, monkeypatch, folder, model):
    shutil.copytree(SUPPORT / "recipe/egs/toy", here / "toy")
    (here / folder).mkdir(exist_ok=True)
    monkeypatch.chdir(here / folder)
    (step,) = json.loads(cli("scan", here / "cuts.jsonl", "--json").stdout)["recommendation"]["steps"]
    wanted = f"icefall:{model}" if model else "my_model.py:workload"
    assert words_of(step["code"]) == [
        "preflight",
        "scan",
        str(here / "cuts.jsonl"),
        "--json",
        "--gpu",
        "0",
        "--model",
        wanted,
    ]


def test_a_changed_command_keeps_the_rest_as_it_was():
    words = ("scan", "my cuts.jsonl", "--memory=8GiB", "--cpu", "--dev", "$(x)", "--", "--memory", "3")
    changed = words_of(Invocation(words).changed({"--memory": "1GiB", "--dev": None}))
    assert changed == ["preflight", "scan", "my cuts.jsonl", "--cpu", "--memory", "1GiB", "--", "--memory", "3"]


def test_checks_steps_make_it_safe_and_its_alternative_runs(cli, here):
    check = ["check", *SCAN[1:], "--dev", "dev.jsonl", "--drop-last", "--max-duration", 900]
    answer = recommended(cli, *check)
    assert answer["state"] == "unsafe" and "buckets that never fill" in answer["causes"][0]
    code = {step["name"]: step["code"] for step in answer["steps"]}
    exec(code["filter"], scope := pasted_scope())
    for name in ("cuts", "dev_cuts"):
        scope[name].to_file(f"kept-{name}.jsonl")
    again = cli("check", "kept-cuts.jsonl", *SCAN[2:], "--dev", "kept-dev_cuts.jsonl", *words_of(code["flags"]))
    assert again.exit_code == 0 and again.stdout.startswith("Safe:")
    follow(answer["alternative"]["steps"], cli)
    assert Path("plan.json").exists()


NOISY = """
import logging, sys, warnings, builders, preflight
own = logging.getLogger("noisy")
own.addHandler(logging.StreamHandler(sys.stderr))
def workload(fails=False):
    own.warning("chatter of a library")
    warnings.warn("chatter of torch")
    assert not fails
    return builders.Cost().workload()
"""


def test_others_logs_stay_out_of_the_report_unless_the_model_fails(cli, here):
    Path("noisy.py").write_text(NOISY)
    arguments = ["scan", "cuts.jsonl", "--model", "noisy.py:workload"]
    assert "chatter" not in cli(*arguments).output
    failed = cli(*arguments, "--option", "fails=true").output
    assert "chatter of a library" in failed and "AssertionError" in failed


def test_a_filter_that_counts_tokens_loads_its_tokenizer(cli, here, bpe_model):
    write(here / "cuts.jsonl", [*spoken(heavy_tailed(300, longest=25)), cut_dict("crammed", 5.0, "x y " * 200)])
    unit = preflight.scan("cuts.jsonl", tokenizer=bpe_model).token_unit
    COST.profile(limits=preflight.Limits(frames=preflight.FrameRule(stride=4)), unit=unit).to_file("profile.json")
    exec(json.loads(cli(*SCAN, "--json").stdout)["paste"]["filter"], scope := pasted_scope())
    assert sorted(cut.id for cut in scope["cuts"]) == sorted(f"cut-{row}" for row in range(300))
