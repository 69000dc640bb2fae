"""Code and commands for the user to paste. Users' text enters them only through repr and shlex.quote."""

from __future__ import annotations

import os
import shlex
import textwrap

from msgspec import Struct

from preflight.integrations.hf import advice as hf
from preflight.memory.limits import ROUND_HALF_UP
from preflight.memory.profile import Recipe
from preflight.planning.keep import KeepRule
from preflight.planning.plan import Plan
from preflight.planning.settings import CLASS_NAMES, SamplerSettings
from preflight.report.scan_report import ScanReport
from preflight.token_unit import CHARACTERS, TokenUnit

WIDTH = 78


class Snippet(Struct, frozen=True):
    name: str
    title: str
    code: str


def snippets(report: ScanReport) -> list[Snippet]:
    """Nothing for a stand-in: settings for the wrong model cause the very OOM that preflight prevents."""
    plan = report.plan
    if plan is None or plan.profile.model.is_stand_in:
        return []
    found = []
    if plan.budget.allocator == "expandable_segments":
        setting = "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
        found.append(Snippet("allocator", "The allocator that this was measured with:", setting))
    if plan.profile.limits.trainer:
        return found + [Snippet(*parts) for parts in hf.snippets(plan, report.plan_path)]
    cuts = "train_cuts" if plan.profile.model.recipe else "cuts"
    code = filter_code(cuts, plan.keep, plan.token_unit)
    dev = plan.validation
    if dev is not None and report.dev is not None and dev.kept_cuts < len(report.dev):
        code += "\n" + filter_code("dev_cuts", dev.keep, plan.token_unit)
    found.append(Snippet("filter", "For levels 1 and 2, in place of the recipe's own filter:", code))
    if plan.flags is not None:
        order = "CutSet.mux with seed 0" if report.corpus.is_mix else "this manifest order"
        found.append(
            Snippet("flags", f"Level 1 (holds for {order}):", flags(plan.flags.settings, plan.profile.model.recipe))
        )
    found.append(Snippet("arguments", "Level 2:", sampler_call(plan.arguments.settings, cuts)))
    saved = "" if report.plan_path else " (run again with --save-plan plan.json)"
    load = f"plan = preflight.Plan.from_file({report.plan_path or 'plan.json'!r})"
    needs_tokenizer = plan.token_unit != CHARACTERS and plan.token_unit.path is None
    sampler = f"sampler = plan.sampler({cuts}{', tokenizer=tokenizer' * needs_tokenizer})"
    found.append(Snippet("sampler", f"Level 3{saved}:", f"{load}\n{sampler}"))
    return found


def flags(settings: SamplerSettings, recipe: Recipe | None) -> str:
    values = {"--max-duration": settings.max_duration}
    if settings.sampler == "bucketing":
        values |= {"--num-buckets": settings.num_buckets, "--drop-last": int(settings.drop_last)}
    if recipe is None:
        return " ".join(f"{flag} {value}" for flag, value in values.items())
    command = shlex.join(["python", _as_path(recipe.script), *recipe.flags])
    lines = [
        command + " \\\n   " + "".join(f" {flag} {values[flag]}" for flag in values if flag in recipe.sampler_flags)
    ]
    for flag in values.keys() - recipe.sampler_flags:
        name = flag[2:].replace("-", "_")
        lines.append(f"# The recipe has no {flag}: set {name}={getattr(settings, name)} in its data module.")
    return "\n".join(lines)


def sampler_call(settings: SamplerSettings, variable: str = "cuts") -> str:
    names = ["max_duration", "max_cuts", "quadratic_duration", "drop_last", "shuffle"]
    if settings.sampler == "bucketing":
        names += ["buffer_size", "num_buckets", "duration_bins"]
    values = {name: getattr(settings, name) for name in names}
    arguments = [f"{name}={list(v) if isinstance(v, tuple) else v}" for name, v in values.items() if v is not None]
    call = f"sampler = {CLASS_NAMES[settings.sampler]}({variable}, {', '.join(arguments)})"
    return textwrap.fill(call, WIDTH, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)


def filter_code(variable: str, keep: KeepRule, unit: TokenUnit) -> str:
    """Plain Python that keeps exactly what the rule keeps."""
    low, high = keep.min_cut_seconds, keep.max_cut_seconds
    name = "keep_dev_cut" if variable == "dev_cuts" else "keep_cut"
    lines = [f"def {name}(c):"]
    conditions = [f"{low!r} <= c.duration <= {high!r}"]
    if keep.drops_by_tokens or keep.drops_by_frames:
        text = '" ".join(s.text for s in c.supervisions if s.text)'
        encode = "sp.encode" if unit.fingerprint.startswith("sentencepiece") else "tokenize"
        lines.append(f"    y = {text}" if unit == CHARACTERS else f"    y = {encode}({text})")
    if keep.drops_by_tokens:
        *shorter, last = keep.ceilings
        under = [f"c.duration <= {top.max_seconds!r} and len(y) <= {top.max_tokens}" for top in shorter]
        either = "\n             or ".join([*under, f"len(y) <= {last.max_tokens}"])
        conditions.append(f"({either})" if under else either)
    if keep.drops_by_frames and (rule := keep.frames):
        rate = int(rule.rate) if rule.rate == int(rule.rate) else rule.rate
        frames = f"(int(c.duration * {rate!r} + {ROUND_HALF_UP}) - {rule.offset}) // {rule.stride}"
        if rule.count_repeats:
            lines.append("    repeats = sum(a == b for a, b in zip(y, y[1:]))")
        conditions.append(f"len(y){' + repeats' * rule.count_repeats} <= {frames}")
    test = "\n        and ".join(conditions)
    lines.append(f"    return ({test})" if len(conditions) > 1 else f"    return {test}")
    return "\n".join([*lines, f"{variable} = {variable}.filter({name})"])


def fix_command(report: ScanReport, plan: Plan) -> str:
    """The command that chunks and merges the cuts which the plan drops for their length."""
    sources = report.corpus.sources
    manifest = sources[0].name if len(sources) == 1 and os.path.isfile(sources[0].name) else "MANIFEST"
    words = ["preflight", "fix", _as_path(manifest), "-o", "fixed.jsonl.gz"]
    if report.plan_path:
        return shlex.join([*words, "--plan", report.plan_path])
    words += ["--min-cut-seconds", repr(plan.min_cut_seconds), "--max-cut-seconds", repr(plan.max_cut_seconds)]
    words += ["--max-cut-tokens", str(plan.keep.max_cut_tokens)] if plan.keep.drops_by_tokens else []
    return shlex.join(words + (["--tokenizer", plan.token_unit.path] if plan.token_unit.path else []))


def _as_path(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path
