"""Code and commands for the user to paste. Users' text enters them only through repr and shlex.quote."""

from __future__ import annotations

import os
import shlex
import textwrap

from msgspec import Struct

from preflight.corpus.corpus import Corpus
from preflight.memory.limits import ROUND_HALF_UP
from preflight.planning.keep import KeepRule
from preflight.planning.plan import Plan
from preflight.planning.settings import CLASS_NAMES, SamplerSettings
from preflight.token_unit import CHARACTERS, TokenUnit

WIDTH = 78


class Snippet(Struct, frozen=True):
    name: str
    title: str
    code: str


def flag_values(settings: SamplerSettings) -> dict[str, float | None]:
    values = {"--max-duration": settings.max_duration}
    if settings.sampler == "bucketing":
        values |= {"--num-buckets": settings.num_buckets, "--drop-last": int(settings.drop_last)}
    return values


def sampler_call(settings: SamplerSettings, variable: str = "cuts") -> str:
    names = ["max_duration", "max_cuts", "quadratic_duration", "drop_last", "shuffle"]
    if settings.sampler == "bucketing":
        names += ["buffer_size", "num_buckets", "duration_bins"]
    values = {name: getattr(settings, name) for name in names}
    arguments = [f"{name}={list(v) if isinstance(v, tuple) else v}" for name, v in values.items() if v is not None]
    call = f"sampler = {CLASS_NAMES[settings.sampler]}({variable}, {', '.join(arguments)})"
    return textwrap.fill(call, WIDTH, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)


def filter_code(variable: str, keep: KeepRule, unit: TokenUnit) -> str:
    name = "keep_dev_cut" if variable == "dev_cuts" else "keep_cut"
    lines = [f"def {name}(c):"]
    if keep.drops_by_tokens or keep.drops_by_frames:
        text = '" ".join(s.text for s in c.supervisions if s.text)'
        encode = "sp.encode" if unit.fingerprint.startswith("sentencepiece") else "tokenize"
        lines.append(f"    y = {text}" if unit == CHARACTERS else f"    y = {encode}({text})")
    return "\n".join([*lines, *keep_lines(keep, "c.duration", "y"), f"{variable} = {variable}.filter({name})"])


def keep_lines(keep: KeepRule, seconds: str, tokens: str) -> list[str]:
    """The end of a Python function that keeps exactly what the rule keeps, given the code for a cut's two sizes."""
    lines, conditions = [], [f"{keep.min_cut_seconds!r} <= {seconds} <= {keep.max_cut_seconds!r}"]
    if keep.drops_by_tokens:
        *shorter, last = keep.ceilings
        under = [f"{seconds} <= {top.max_seconds!r} and len({tokens}) <= {top.max_tokens}" for top in shorter]
        either = "\n             or ".join([*under, f"len({tokens}) <= {last.max_tokens}"])
        conditions.append(f"({either})" if under else either)
    if keep.drops_by_frames and (rule := keep.frames):
        rate = int(rule.rate) if rule.rate == int(rule.rate) else rule.rate
        frames = f"(int({seconds} * {rate!r} + {ROUND_HALF_UP}) - {rule.offset}) // {rule.stride}"
        if rule.count_repeats:
            lines.append(f"    repeats = sum(a == b for a, b in zip({tokens}, {tokens}[1:]))")
        conditions.append(f"len({tokens}){' + repeats' * rule.count_repeats} <= {frames}")
    test = "\n        and ".join(conditions)
    return [*lines, f"    return ({test})" if len(conditions) > 1 else f"    return {test}"]


def fix_command(corpus: Corpus, plan: Plan, plan_path: str | None) -> str:
    """The command that chunks and merges the cuts which the plan drops for their length."""
    sources = corpus.sources
    manifest = sources[0].name if len(sources) == 1 and os.path.isfile(sources[0].name) else "MANIFEST"
    words = ["preflight", "fix", as_path(manifest), "-o", "fixed.jsonl.gz"]
    if plan_path:
        return shlex.join([*words, "--plan", plan_path])
    words += ["--min-cut-seconds", repr(plan.min_cut_seconds), "--max-cut-seconds", repr(plan.max_cut_seconds)]
    words += ["--max-cut-tokens", str(plan.keep.max_cut_tokens)] if plan.keep.drops_by_tokens else []
    return shlex.join(words + (["--tokenizer", plan.token_unit.path] if plan.token_unit.path else []))


def as_path(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path
