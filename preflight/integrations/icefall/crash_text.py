"""The report of ``preflight explain``."""

from collections.abc import Iterator

from preflight.integrations.icefall.crash import TERM_NAMES, Explanation
from preflight.units import format_bytes, format_seconds, plural

_OTHER_CAUSES = (
    "Read the first exception in the log, which may not be an OOM at all. If it is one, look for another process on "
    "the GPU (nvidia-smi)."
)


def paragraphs(found: Explanation, max_duration: float | None) -> Iterator[tuple[str, str]]:
    shape, culprit = found.shape, found.culprit
    if found.size_explains is False:
        yield "Its size does not explain the failure.", _OTHER_CAUSES
    elif culprit is not None and found.shape_without_culprit is not None:
        size = f"{format_seconds(culprit.seconds)}, {plural(culprit.words, 'word')}"
        yield "One cut made it large:", f"{culprit.id} ({size}). Without it the batch is {found.shape_without_culprit}."
    elif found.size_explains:
        yield "The batch is too large as a whole:", "no single cut stands out. Run preflight scan for safe settings."
    else:
        yield (
            "Nothing in its shape explains the failure:",
            f"no cut stands out, so it is much like the other batches. {_OTHER_CAUSES} With --profile, preflight "
            "also compares it with the GPU.",
        )
    padded = shape.cuts * shape.seconds
    yield "Batch:", f"{list(found.inputs)}, {shape}: {padded:,.0f} s padded, {found.padding_share:.0%} of it padding."
    if found.peak_bytes is not None and found.budget_bytes is not None:
        smaller = found.peak_bytes_without_culprit
        rest = f"; {format_bytes(smaller)} without {culprit.id}" if smaller and culprit else ""
        yield (
            "Memory:",
            f"up to {format_bytes(found.peak_bytes)}, where {format_bytes(found.budget_bytes)} can be used{rest}.",
        )
    if found.term is not None:
        yield "Largest term:" if found.peak_bytes else "Term:", f"{TERM_NAMES[found.term]}."
    if max_duration is not None and found.least_max_duration > 1.01 * max_duration:
        yield (
            f"The limit in force was not {max_duration:g}:",
            f"this batch needs a max_duration of {found.least_max_duration:,.1f} or more. Resuming with --start-batch "
            "restores the checkpoint's value; see preflight check --checkpoint FILE.",
        )
    elif culprit is not None and found.least_max_duration:
        yield (
            "max_duration does not bound it:",
            f"a dynamic sampler adds the last cut unchecked, so any value from {found.least_max_duration:,.1f} up can "
            "emit this batch. Filter such cuts, or split them with preflight fix.",
        )
    if found.has_non_finite_features:
        yield "Its features hold NaN or infinity,", "which can fail a step by itself. Extract them again."
