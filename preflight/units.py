"""Sizes, times and counts as people write and read them."""

import re

from preflight.errors import InputError

MiB = 1 << 20
GiB = 1 << 30

_SIZE = re.compile(r"\s*(\d{1,9}(?:\.\d+)?)\s*([kmgt])(i?b)?\s*", re.IGNORECASE)


def parse_bytes(size: str | int) -> int:
    """Read ``"24GiB"`` or ``"24G"`` (powers of 1024), ``"24GB"`` (powers of 1000) or a number of bytes."""
    count = size if isinstance(size, int) else 0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        base = 1000 if (match[3] or "").lower() == "b" else 1024
        count = int(float(match[1]) * base ** ("kmgt".index(match[2].lower()) + 1))
    if count < 1024:
        raise InputError(f"memory is {size!r}, expected a size with its unit, such as 24GiB or 512MiB.")
    return count


def format_bytes(count: float) -> str:
    if abs(count) >= GiB:
        return f"{count / GiB:,.2f} GiB"
    return f"{count / MiB:,.0f} MiB" if abs(count) >= 10 * MiB else f"{count / MiB:.1f} MiB"


def format_audio(seconds: float) -> str:
    """An amount of audio or time, in the unit that keeps it readable."""
    if seconds >= 3600:
        return f"{seconds / 3600:,.1f} h"
    return f"{seconds / 60:.1f} min" if seconds >= 180 else f"{seconds:.1f} s"


def format_seconds(seconds: float) -> str:
    """The length of one cut."""
    return f"{seconds:,.1f} s" if seconds >= 10 else f"{seconds:.3g} s"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def printable(text: str, width: int | None = None) -> str:
    """Users' text with control characters spelled out, so that it cannot steer a terminal or break a line."""
    if width is not None and len(text) > width:
        text = text[: width - 1] + "…"
    return "".join(char if char.isprintable() or char in "\u200c\u200d" else ascii(char)[1:-1] for char in text)
