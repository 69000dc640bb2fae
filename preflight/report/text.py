"""A recommendation as lines of text, for a terminal or a log."""

import textwrap
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from preflight.report.recommendation import Recommendation, State, Step
from preflight.units import printable

LOG_WIDTH = 100
INDENT = "   "
SHORT_CODE_LINES = 4  # an alternative with more is left to --details
STYLES: dict[State, str] = {
    "confirmed": "bold green",
    "safe": "bold green",
    "predicted": "bold yellow",
    "stand_in": "bold yellow",
    "scanned": "bold",
    "nothing_fits": "bold red",
    "unsafe": "bold red",
}


class Line(NamedTuple):
    text: str = ""
    style: str = ""


def as_text(recommendation: Recommendation) -> str:
    return "\n".join(line.text for line in lines(recommendation, LOG_WIDTH))


def lines(recommendation: Recommendation, width: int, brief: bool = False) -> Iterator[Line]:
    """With ``brief``, a long alternative is named without its steps."""
    yield from wrapped(recommendation.verdict, width, STYLES[recommendation.state])
    for cause in recommendation.causes:
        yield from wrapped(cause, width)
    if recommendation.steps:
        yield Line()
        yield from numbered(recommendation.steps, width)
    if left_out := recommendation.left_out:
        yield Line()
        yield from wrapped(left_out.summary, width)
        for reason in left_out.reasons:
            yield from wrapped(reason, width, first=" - ", rest=INDENT)
        yield from numbered([left_out.remedy] if left_out.remedy else [], width)
    if other := recommendation.alternative:
        is_long = brief and sum(len(step.code.splitlines()) for step in other.steps) > SHORT_CODE_LINES
        yield Line()
        yield from wrapped(other.summary + " --details shows how." * is_long, width)
        yield from numbered(() if is_long else other.steps, width)
    if recommendation.notes:
        yield Line()
    for note in recommendation.notes:
        yield from wrapped(note, width)


def numbered(steps: Iterable[Step], width: int) -> Iterator[Line]:
    """Code is never wrapped, and only a shell's is indented, so that it can be pasted."""
    steps = list(steps)
    for number, step in enumerate(steps, 1):
        yield from wrapped(step.text, width, "bold", *((f"{number}. ", INDENT) if len(steps) > 1 else ("", "")))
        indent = "    " * (step.language == "sh")
        yield from (Line(indent + printable(row), "cyan") for row in step.code.split("\n") if step.code)


def wrapped(text: str, width: int, style: str = "", first: str = "", rest: str = "") -> Iterator[Line]:
    """An id stays whole, however long."""
    options = textwrap.TextWrapper(width, first, rest, break_long_words=False, break_on_hyphens=False)
    return (Line(row, style) for row in options.wrap(printable(text)))
