"""The ledger of ``preflight fix``, as text and as JSON."""

import json

import msgspec

from preflight.repair.ledger import FixResult, Tally
from preflight.repair.rules import NO_SECONDS_LIMIT, NO_TOKEN_LIMIT
from preflight.units import format_audio, plural, printable

_EVIDENCE = {
    "supervisions": "between supervisions",
    "word_times": "at timed words",
    "alignment": "at aligned words",
    "windows": "into windows",
}


def fix_json(result: FixResult) -> str:
    document = msgspec.to_builtins(result)
    keep = result.keep
    del document["keep"]
    document["limits"] = {
        "min_cut_seconds": keep.min_cut_seconds,
        "max_cut_seconds": keep.max_cut_seconds if keep.max_cut_seconds < NO_SECONDS_LIMIT else None,
        "max_cut_tokens": keep.max_cut_tokens if keep.max_cut_tokens < NO_TOKEN_LIMIT else None,
    }
    return json.dumps(document, indent=1)


def fix_text(result: FixResult) -> str:
    lines = [f"{'':12}{'cuts':>11}{'seconds':>16}{'words':>14}", _row("Read", result.read)]
    if abs(result.gap_seconds) >= 0.005:
        lines.append(f"{'Gaps merged':12}{'':11}{result.gap_seconds:>16,.2f}")
    lines += [
        _row("Written", result.written, result.output_path),
        _row("Set aside", result.set_aside, result.set_aside_path),
        "",
        f"{plural(result.unchanged.cuts, 'cut')} unchanged.",
    ]
    split, merged = result.split, result.merged
    if split.before.cuts:
        how = ", ".join(f"{count:,} {_EVIDENCE[source]}" for source, count in result.split_by.items())
        kept = format_audio(split.after.seconds)
        lines.append(f"{plural(split.before.cuts, 'long cut')} split into {split.after.cuts:,} ({kept}): {how}.")
    if merged.before.cuts:
        lines.append(f"{merged.before.cuts:,} cuts merged into {merged.after.cuts:,}, to keep the short ones.")
    if result.trimmed.before.cuts:
        lines.append(f"{plural(result.trimmed.before.cuts, 'cut')} had a supervision trimmed to fit, by 50 ms at most.")
    if result.copied_fields:
        names = ", ".join(printable(name, 40) for name in result.copied_fields)
        lines.append(f"Each piece repeats its parent's custom {names} in full. Recompute any that follow the text.")

    if result.reasons:
        lines += ["", "Set aside:"]
    for reason in result.reasons:
        lines.append(f"  {plural(reason.size.cuts, 'cut')}, {format_audio(reason.size.seconds)}: {reason.summary}")
        for cut_id, detail in reason.examples:
            lines.append(f"      {printable(cut_id, 80)}" + (f" ({printable(detail, 200)})" if detail else ""))
    if unaligned := next((reason for reason in result.reasons if reason.reason == "no_evidence"), None):
        lines += ["", f"To keep up to {format_audio(unaligned.size.seconds)} more, run again with --align."]
    if not result.written.cuts:
        lines += ["", "No cut was kept, so the output is empty. Check the limits."]
    return "\n".join(lines)


def _row(label: str, size: Tally, path: str = "") -> str:
    return f"{label:12}{size.cuts:>11,}{size.seconds:>16,.2f}{size.words:>14,}  {printable(path)}".rstrip()
