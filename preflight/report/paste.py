"""Code and commands for the user to paste. Users' text enters them only through repr and shlex.quote."""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Sequence
from itertools import count

from preflight.corpus.columns import MAX_VALID_SECONDS
from preflight.corpus.corpus import Corpus, Source
from preflight.corpus.faults import SUPERVISION_TOLERANCE_SECONDS as TOLERANCE
from preflight.corpus.faults import Flag
from preflight.memory.limits import ROUND_HALF_UP
from preflight.planning.faults import FLAG_FAULTS, Refusals
from preflight.planning.keep import KeepRule
from preflight.planning.plan import Plan
from preflight.planning.settings import CLASS_NAMES, SamplerSettings
from preflight.report.invocation import Invocation, command_text
from preflight.token_unit import CHARACTERS, TokenUnit

WIDTH = 78


# What a cut must satisfy to be without each flag, in lhotse's terms.
_FLAG_TESTS = {
    Flag.PAST_SOURCE: "not preflight.reaches_past_source(c)",
    Flag.INCONSISTENT: "not preflight.is_inconsistent(c)",
    Flag.NO_SUPERVISION: "len(c.supervisions) > 0",
    Flag.SEVERAL_SUPERVISIONS: "len(c.supervisions) < 2",
    Flag.NULL_TEXT: "all(s.text is not None for s in c.supervisions)",
    Flag.NO_TEXT: r'any(s.text.strip(" \t\r\n") for s in c.supervisions)',
    Flag.STICKS_OUT: f"all(-{TOLERANCE} <= s.start < s.end <= c.duration + {TOLERANCE} for s in c.supervisions)",
    Flag.SHORT_SUPERVISION: "all(frames(s.start) < 1 and frames(s.duration) >= frames(c.duration)\n"
    "                for s in c.supervisions)",
}
_IMPORTS = {
    "past_source": "import preflight",
    "inconsistent": "import preflight",
    "short_supervision": "from lhotse.utils import compute_num_frames",
}
_FRAMES = "    frames = lambda s: compute_num_frames(s, c.frame_shift or 0.01, c.sampling_rate)"
_BY_TOKENS = ("label_past_vocabulary", "long_with_little_text", "short_with_much_text")


def flag_values(settings: SamplerSettings) -> dict[str, float | None]:
    values = {"--max-duration": settings.max_duration}
    if settings.sampler == "bucketing":
        values |= {"--num-buckets": settings.num_buckets, "--drop-last": int(settings.drop_last)}
    return values


def sampler_call(settings: SamplerSettings, variable: str = "cuts", name: str = "sampler") -> str:
    names = ["max_duration", "max_cuts", "quadratic_duration", "drop_last", "shuffle"]
    if settings.sampler == "bucketing":
        names += ["buffer_size", "num_buckets", "duration_bins"]
    values = {key: getattr(settings, key) for key in names}
    arguments = [f"{key}={list(v) if isinstance(v, tuple) else v}" for key, v in values.items() if v is not None]
    call = f"{name} = {CLASS_NAMES[settings.sampler]}({variable}, {', '.join(arguments)})"
    return textwrap.fill(call, WIDTH, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)


def filter_code(variable: str, keep: KeepRule, unit: TokenUnit, encode: str | None = None) -> str:
    """A filter of lhotse cuts that keeps exactly what the rule keeps.

    ``encode`` is the code for the tokens of a text, at ``{}``, where the script has a tokenizer of its own.
    """
    name = "keep_dev_cut" if variable.startswith(("dev", "valid")) else "keep_cut"
    lines = list(dict.fromkeys(_IMPORTS[kind] for kind in keep.also_drops if kind in _IMPORTS))
    lines.append(f"def {name}(c):")
    lines += [_FRAMES] * ("short_supervision" in keep.also_drops)
    conditions = [_cut_condition(kind, keep.refusals) for kind in keep.also_drops if kind not in _BY_TOKENS]
    if keep.drops_by_tokens or keep.drops_by_frames or len(conditions) < len(keep.also_drops):
        text = '" ".join(s.text for s in c.supervisions if s.text)'
        if encode is None:
            loading, encode = _tokenizer_code(unit)
            lines = loading + lines
        lines.append(f"    y = {encode.format(text)}")
    lines += keep_lines(keep, "c.duration", "y", conditions)
    return "\n".join([*lines, f"{variable} = {variable}.filter({name})"])


def _tokenizer_code(unit: TokenUnit) -> tuple[list[str], str]:
    """The lines that load it, and the code that uses it."""
    kind, path = unit.fingerprint.partition(":")[0], unit.path
    if unit == CHARACTERS:
        return [], "{}"
    if kind == "sentencepiece":
        loading = ["import sentencepiece", f"sp = sentencepiece.SentencePieceProcessor({path!r})"]
        return loading if path else ["# sp is your SentencePiece model"], "sp.encode({})"
    if kind != "hf" or path is None:
        return ["# tokenize is your function from a text to its tokens"], "tokenize({})"
    if path.endswith(".json"):
        return [
            "import tokenizers",
            f"tokenizer = tokenizers.Tokenizer.from_file({path!r})",
        ], "tokenizer.encode({}).ids"
    loading = ["import transformers", f"tokenizer = transformers.AutoTokenizer.from_pretrained({path!r})"]
    return loading, "tokenizer.encode({})"


def _cut_condition(kind: str, refusals: Refusals) -> str:
    if kind == "other_features":
        same = f"(c.num_features, c.frame_shift) == {refusals.features}"
        return same if refusals.needs_features else f"(not c.has_features or {same})"
    tests = [test for flag, test in _FLAG_TESTS.items() if flag & FLAG_FAULTS[kind] & refusals.flags]
    return "\n        and ".join(tests)


def keep_lines(keep: KeepRule, seconds: str, tokens: str, more: Sequence[str] = ()) -> list[str]:
    """The end of a Python function that keeps exactly what the rule keeps, given the code for a cut's two sizes."""
    low = f"{keep.min_cut_seconds!r} <= " * (keep.min_cut_seconds > 0)
    high = f" <= {keep.max_cut_seconds!r}" * (keep.max_cut_seconds < MAX_VALID_SECONDS)
    lines, conditions = [], [*[f"{low}{seconds}{high}"] * bool(low or high), *more]
    if "label_past_vocabulary" in keep.also_drops:
        conditions.append(f"max({tokens}, default=0) < {keep.refusals.vocabulary}")
    if "short_with_much_text" in keep.also_drops and (much := keep.refusals.much_text):
        conditions.append(f"(len({tokens}) < {much[0]} or len({tokens}) <= {much[1]!r} * {seconds})")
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
    test = "\n        and ".join(conditions) or "True"
    return [*lines, f"    return ({test})" if len(conditions) > 1 else f"    return {test}"]


def fix_command(corpus: Corpus, plan: Plan, plan_path: str | None, invocation: Invocation) -> str | None:
    """The command that splits and merges the cuts which the plan drops for their length."""
    if plan_path:
        return fix_with(corpus, ["--plan", plan_path], invocation)
    words = ["--min-cut-seconds", repr(plan.min_cut_seconds), "--max-cut-seconds", repr(plan.max_cut_seconds)]
    words += ["--max-cut-tokens", str(plan.keep.max_cut_tokens)] if plan.keep.drops_by_tokens else []
    words += ["--one-supervision"] * bool(
        {"several_supervisions", "short_supervision"} & {f.kind for f in plan.dropped}
    )
    return fix_with(corpus, words + (["--tokenizer", plan.token_unit.path] if plan.token_unit.path else []), invocation)


def fix_with(corpus: Corpus, options: list[str], invocation: Invocation) -> str | None:
    """A command for each input. None if one of them is no file that ``preflight fix`` can take."""
    if invocation.value("--duration-field"):
        return None
    commands, field = [], invocation.value("--text-field")
    options = [*options, "--text-field", field] if field else options
    for source in corpus.sources:
        if source.format not in ("cuts", "nemo", "kaldi") or not os.path.exists(source.name):
            return None
        align = ["--align"] * (source.format != "cuts" and corpus.has_text)  # only lhotse's cuts have word times
        words = ["preflight", "fix", as_path(source.name), "-o", as_path(_fixed_name(source)), *options, *align]
        commands.append(command_text(words))
    return "\n".join(commands)


def _fixed_name(source: Source) -> str:
    """Beside the input, so that relative paths to audio still hold, and never a file that is there."""
    folder, name = os.path.split(os.path.normpath(source.name))
    stem = re.sub(r"(\.(jsonl?|ya?ml|gz|idxpack))+$", "", name)
    suffix = {"cuts": ".jsonl.gz", "nemo": ".json", "kaldi": ""}[source.format]
    folder = folder if os.access(folder or ".", os.W_OK) else ""
    paths = (os.path.join(folder, f"{stem}_fixed{number if number > 1 else ''}{suffix}") for number in count(1))
    return next(path for path in paths if not os.path.exists(path))


def sources_code(plan: Plan, invocation: Invocation) -> str:
    """Python for the data that the plan was made for, read as it was then."""
    names = [source.name for source in plan.corpus.sources] if plan.corpus else []
    if not (names and all(map(os.path.exists, names))):
        return "dataset"
    code = repr(names[0] if len(names) == 1 else names)
    given = {name: invocation.value(f"--{name.replace('_', '-')}") for name in ("text_field", "duration_field")}
    if not any(given.values()):
        return code
    options = [f"{name}={value!r}" for name, value in (given | {"tokenizer": plan.token_unit.path}).items() if value]
    return f"preflight.scan({code}, {', '.join(options)})"


def as_path(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path
