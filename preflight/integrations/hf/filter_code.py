"""A plan's rule as a dataset filter to paste, on the columns that the dataset has."""

from __future__ import annotations

from msgspec import structs

from preflight.corpus.columns import TableColumns
from preflight.integrations.hf.reach import ANY_SECONDS, ANY_TOKENS
from preflight.integrations.hf.setup import setup_of
from preflight.planning.keep import Ceiling, KeepRule
from preflight.planning.plan import Plan
from preflight.report import paste

_BY_SECONDS = {"below_min_cut_seconds", "above_max_cut_seconds", "too_long_for_model", "long_with_little_text"}
_BY_TOKENS = {"too_many_tokens", "cannot_fit"}
_ALSO_BY_TOKENS = ("label_past_vocabulary", "short_with_much_text")


def columns_of(plan: Plan) -> TableColumns | None:
    """Those that were scanned; for a manifest, those that the Trainer's dataset will have. None if no columns do."""
    setup, sources = setup_of(plan.profile), plan.corpus.sources if plan.corpus else ()
    needs_seconds = any(found.kind in _BY_SECONDS for found in plan.dropped)
    scanned = {source.columns and structs.replace(source.columns, names=()) for source in sources}
    if not setup.reads_columns or len(scanned) > 1:
        return None
    if columns := next(iter(scanned), None):
        return None if columns.kind == "padded" and needs_seconds else columns
    if not plan.profile.limits.pads_to_seconds:
        return TableColumns((), setup.input_name, "input", *setup.input_seconds, labels="labels")
    if not needs_seconds:
        return TableColumns((), setup.input_name, "padded", labels="labels")
    if sources and sources[0].format == "audio_folder":
        return TableColumns((), "audio", "audio", labels="labels")
    return TableColumns((), "duration", "seconds", labels="labels")


def needs_tokenizer(code: str) -> bool:
    return "= tokenizer(" in code


def filter_code(variable: str, plan: Plan, rule: KeepRule, columns: TableColumns) -> str:
    """Tests only for the faults that this dataset has."""
    kinds = {found.kind for found in plan.dropped}
    has_gaps = bool(kinds & {"no_text", "no_supervision"}) or not (plan.corpus is None or plan.corpus.valid.all())
    rule = structs.replace(
        rule,
        drops_by_tokens=rule.max_cut_tokens < ANY_TOKENS and bool(kinds & _BY_TOKENS),
        drops_by_frames="too_few_frames" in kinds,
        also_drops=tuple(kind for kind in _ALSO_BY_TOKENS if kind in kinds),
    )
    inputs, lines, more = {}, [], []
    if columns.kind == "padded":  # its length cannot pass the model's
        ceilings = tuple(Ceiling(ANY_SECONDS, rule.max_cut_tokens) for _ in rule.ceilings[:1])
        rule = structs.replace(rule, min_cut_seconds=0.0, ceilings=ceilings)
    else:
        name, seconds = _seconds_code(columns)
        inputs[name] = columns.length
        lines += [f"    seconds = {seconds}"] * (seconds != "seconds")
        more += ["seconds > 0"] * (has_gaps and not rule.min_cut_seconds)
    if "long_with_little_text" in kinds and (little := rule.refusals.little_text):
        more.append(f"(seconds <= {little[0]!r} or len(labels) >= {little[1]!r} * seconds)")
    test = paste.keep_lines(rule, "seconds", "labels", more)
    if (column := columns.labels or columns.text) and (has_gaps or any("labels" in line for line in test)):
        is_encoded = not columns.labels and plan.token_unit.fingerprint.startswith("hf:")
        inputs["text" if is_encoded else "labels"] = column
        lines += ["    labels = tokenizer(text).input_ids"] * is_encoded
    guard = [f"    if {' or '.join(f'{name} is None' for name in inputs)}:", "        return False"] * has_gaps
    function = f"keep_{variable.removesuffix('_dataset')}"
    start = ["import preflight.hf"] * (columns.kind == "audio") + [f"def {function}({', '.join(inputs)}):"]
    end = [f"{variable} = {variable}.filter(", f"    {function}, input_columns={list(inputs.values())!r})"]
    return "\n".join([*start, *guard, *lines, *test, *end])


def _seconds_code(columns: TableColumns) -> tuple[str, str]:
    """A name for the column's value, and the seconds from it."""
    if columns.kind == "audio":
        return "audio", "preflight.hf.seconds_of(audio)"
    if columns.kind == "seconds" and columns.scale == 1:
        return "seconds", "seconds"
    name, value = ("inputs", "len(inputs)") if columns.kind == "input" else ("length", "length")
    seconds = f"{value} / {1 / columns.scale:.10g}"
    return name, f"round({seconds} + {columns.extra_seconds:.8g}, 8)" if columns.extra_seconds else seconds
