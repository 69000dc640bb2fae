"""The one answer that every report opens with. The terminal, the page, the notebook, logs and JSON draw it."""

from typing import Literal

from msgspec import Struct

from preflight.planning.forecast import Forecast

State = Literal["confirmed", "predicted", "stand_in", "scanned", "nothing_fits", "safe", "unsafe"]


class Edit(Struct, frozen=True):
    """The lines of a file that a step's code replaces, counted from 1. With none, it goes before ``first_line``."""

    path: str
    first_line: int
    lines: int


class Step(Struct, frozen=True):
    """One thing to do, and the text to paste for it."""

    text: str
    code: str = ""
    name: str = ""  # its key under "paste" in --json
    language: Literal["python", "sh", "yaml"] = "python"
    edit: Edit | None = None


class Option(Struct, frozen=True):
    """One safe way to train. Its steps are complete without those of any other."""

    name: str
    title: str  # a few words, for a table's row
    steps: tuple[Step, ...]
    forecast: Forecast | None = None
    summary: str = ""  # a sentence on why to take it in place of the recommended one


class LeftOut(Struct, frozen=True):
    summary: str
    reasons: tuple[str, ...] = ()
    remedy: Step | None = None  # what would keep some of it


class Recommendation(Struct, frozen=True, kw_only=True):
    """In the order that it is read."""

    state: State
    verdict: str
    causes: tuple[str, ...] = ()  # what shaped the answer; a sentence or two each
    steps: tuple[Step, ...] = ()
    left_out: LeftOut | None = None
    alternative: Option | None = None
    notes: tuple[str, ...] = ()
