"""Steps that edit a recipe's ``train.py``. Each names its lines, if the file is laid out as icefall's are."""

import os
import textwrap
from collections.abc import Callable, Iterable

from msgspec import structs

from preflight.integrations.icefall.script import Place, Script
from preflight.report import paste
from preflight.report.recommendation import Step

INDENT = "    "


def filtering(
    script: Script, loader: str, code_for: Callable[[str], str] | None, keeps_old: bool = False
) -> list[Step]:
    """Put a filter, or none, in place of the recipe's own. ``code_for`` is given the variable that holds the cuts."""
    is_dev = loader == "valid_dl"
    name, what = ("dev_filter", "the dev set's filter") if is_dev else ("filter", "the length filter")
    old, steps = None if keeps_old else script.length_filter(loader), []
    if old is not None and old.is_nested:  # it may never run, so ours cannot go there
        steps, old = [replacing(script, old, what, "pass")], None
    if code_for is None and not (keeps_old or script.before_loader(loader)):
        return [Step(f"In {_name(script)}, remove any filter on the cuts' lengths: none is needed.")]
    if code_for is None:
        text = f"In {_name(script)}, delete {old} ({what}): it is not needed."
        return [Step(text, edit=old.edit)] if old else steps
    place = old or script.before_loader(loader)
    code = code_for(place.variable if place else "valid_cuts" if is_dev else "train_cuts")
    return [*steps, replacing(script, place, what, code, name)]


def replacing(script: Script, place: Place | None, what: str, code: str, name: str = "") -> Step:
    if place is None:
        return Step(f"In {_name(script)}, in place of {what}:", textwrap.indent(code, INDENT), name)
    where = f"replace {place} ({what}) with" if place.edit.lines else f"add before {place}"
    return Step(f"In {_name(script)}, {where}:", textwrap.indent(code, place.indent), name, edit=place.edit)


def wrapped_call(code: str) -> str:
    """For a call without spaces in its strings."""
    width = paste.WIDTH - len(INDENT)
    return textwrap.fill(code, width, subsequent_indent=INDENT, break_long_words=False, break_on_hyphens=False)


def last_line_first(steps: Iterable[Step]) -> list[Step]:
    """So that no edit moves the lines that a later one names. The file is named once."""
    ordered = sorted(steps, key=lambda step: (-step.edit.first_line, -step.edit.lines) if step.edit else (0, 0))
    for number, step in enumerate(ordered[1:], 1):
        if step.edit is not None:
            ordered[number] = structs.replace(step, text="Then " + step.text.rsplit(".py, ", 1)[1])
    return ordered


def _name(script: Script) -> str:
    return os.path.normpath(script.path)
