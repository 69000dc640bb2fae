"""The ledger of ``preflight fix``, as text and as JSON."""

import json
import shlex

import msgspec

from preflight.repair.cuts import Fault
from preflight.repair.ledger import FixResult, Tally
from preflight.repair.rules import NO_SECONDS_LIMIT, NO_TOKEN_LIMIT
from preflight.units import format_audio, format_seconds, plural, printable

REASONS = {
    "text_too_short": "text too short for its audio",
    "text_too_long": "text too long for its audio",
    "too_many_tokens": "more tokens than the model has frames for",
    "no_evidence": "too long, and no word times show where to split",
    "poor_alignment": "too long, and the text does not align with the audio",
    "audio_unreadable": "too long, and the audio could not be read for alignment",
    "no_neighbour": "too short, and no neighbour to merge with",
    "no_text": "audio without words",
    "past_source": "it reaches past the end of its recording or features",
    "inconsistent": "its recording ids, channels or lengths contradict each other",
    "several_supervisions": "its supervisions overlap, and the model takes one a cut",
    "short_supervision": "its supervision is shorter than the cut",
    "label_past_vocabulary": "a token that the model's vocabulary lacks",
    "other_features": "features of another size or frame shift than the rest",
    "supervision_outside_cut": "a supervision lies outside the cut",
    "undividable_text": "another text field cannot be divided with the transcript",
    "invalid_duration": "duration is zero, negative, NaN or infinite",
    "cannot_split": "too long, and cannot be divided into pieces within the limits",
}
_DETAILS = {
    "": "",
    "duration": "duration is {duration}",
    "length": "{seconds}",
    "instant": "it has no length",
    "start": "its start is {start}",
    "excess": "by {seconds}",
    "words": "{words} in {seconds}",
    "size": "{seconds}, {tokens}",
    "rate": "{tokens} in {seconds}; the median is {median:.3g} a second",
    "remainder": "what is left after the last window is too short",
    "overlap": "its supervisions overlap, or are too short to stand alone",
    "stray_label": "a supervision has no duration or lies outside the cut, so no piece would hold it",
    "instant_text": "a supervision with text has no duration",
    "only_padding": "it is only padding",
    "unclippable_mix": "lhotse cannot clip this mix: {error}",
    "between_tracks": "a piece of this mix would start or end between its tracks",
    "unalignable_length": "alignment takes from {shortest} s to {hours} h of audio",
    "unspellable": "the model's letters cannot spell most of the words",
    "unfinished": "the text cannot be followed to its end",
    "agreement": "the model heard {share:.0%} of the letters",
    "unreliable_passage": "no reliable word boundary in a passage",
    "no_recording": "the cut has features but no recording",
    "not_a_file": "its source is of type {source_type}, and preflight runs no command and opens no URL",
    "in_archive": "{path}: preflight reads no audio from inside archives",
    "missing_file": "{path}: no such file",
    "other_length": "its audio lasts {seconds}",
    "field": "{name}",
    "error": "{error}",
}
_EVIDENCE = {
    "supervisions": "between supervisions",
    "word_times": "at timed words",
    "alignment": "at aligned words",
    "windows": "into windows",
}


def describe(fault: Fault) -> str:
    """The detail beside a reason, in the report and in the set-aside file."""
    facts = fault.facts
    shown = {name: plural(int(facts[name]), name[:-1]) for name in facts.keys() & {"words", "tokens"}}
    shown |= {"seconds": format_seconds(float(facts.get("seconds", 0)))}
    return _DETAILS[fault.kind].format_map(facts | shown)


def fix_json(result: FixResult) -> str:
    document = msgspec.to_builtins(result)
    keep = result.keep
    del document["keep"]
    document["reasons"] = [{**found, "summary": REASONS[found["reason"]]} for found in document["reasons"]]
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
    if abs(result.resized_seconds) >= 0.005:
        lines.append(f"{'Edges moved':12}{'':11}{result.resized_seconds:>16,.2f}")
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
        lines.append(f"{plural(split.before.cuts, 'cut')} split into {split.after.cuts:,} ({kept}): {how}.")
    if merged.before.cuts:
        lines.append(f"{merged.before.cuts:,} cuts merged into {merged.after.cuts:,}, to keep the short ones.")
    if result.trimmed.before.cuts:
        lines.append(f"{plural(result.trimmed.before.cuts, 'cut')} had an edge moved, to fit its supervision or audio.")
    if result.copied_fields:
        names = ", ".join(printable(name, 40) for name in result.copied_fields)
        lines.append(f"Each piece repeats its parent's {names} in full.")

    if result.reasons:
        lines += ["", "Set aside:"]
    for reason in result.reasons:
        size = reason.size
        lines.append(f"  {plural(size.cuts, 'cut')}, {format_audio(size.seconds)}: {REASONS[reason.reason]}")
        for cut_id, detail in reason.examples:
            lines.append(f"      {printable(cut_id, 80)}" + (f" ({printable(detail, 200)})" if detail else ""))
    if unaligned := next((reason for reason in result.reasons if reason.reason == "no_evidence"), None):
        lines += ["", f"To keep up to {format_audio(unaligned.size.seconds)} more, run again with --align."]
    if undivided := next((reason for reason in result.reasons if reason.reason == "undividable_text"), None):
        name = shlex.quote(printable(undivided.examples[0][1], 80))
        lines += [
            "",
            f"If training does not use {name}, run again with --drop-field {name}.",
            f"If it is true of every part of a cut, as a title is, run again with --copy-field {name}.",
        ]
    if not result.written.cuts:
        lines += ["", "No cut was kept, so the output is empty. Check the limits."]
    return "\n".join(lines)


def _row(label: str, size: Tally, path: str = "") -> str:
    return f"{label:12}{size.cuts:>11,}{size.seconds:>16,.2f}{size.words:>14,}  {printable(path)}".rstrip()
