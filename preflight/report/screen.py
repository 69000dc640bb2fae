"""Printing to a terminal. Text is never read as markup, and control characters are spelled out."""

import textwrap
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

from preflight.units import printable

MAX_WIDTH = 100


class Screen:
    def __init__(self) -> None:
        self._console = Console(soft_wrap=True, highlight=False, markup=False, emoji=False)
        self.width = max(min(self._console.width, MAX_WIDTH), 40)

    def blank(self) -> None:
        self._console.print()

    def line(self, text: str, style: str = "") -> None:
        """Not wrapped, so that it can be pasted."""
        self._console.print(Text(printable(text), style))

    def paragraph(self, text: str, lead: str = "", style: str = "bold", indent: str = "", hang: str = "") -> None:
        """``lead`` is a start of the text that is set in ``style``."""
        wrapped = textwrap.fill(
            printable(f"{lead} {text}".strip()),
            self.width - 1,
            initial_indent=indent,
            subsequent_indent=indent + hang,
            break_on_hyphens=False,
            break_long_words=False,
        )
        shown = Text(wrapped)
        shown.stylize(style, len(indent), len(indent) + len(printable(lead)))
        self._console.print(shown)

    def paragraphs(self, paragraphs: Iterable[tuple[str, str]]) -> None:
        """Pairs of a lead and a text; the lead ``code`` marks text to paste."""
        styles = {"Safe:": "bold green", "Unsafe:": "bold red", "Stand-in:": "bold yellow"}
        for lead, text in paragraphs:
            if lead == "code":
                self.code(text)
            else:
                self.paragraph(text, lead, styles.get(lead, "bold"), hang="  ")

    def code(self, code: str) -> None:
        for line in code.split("\n"):
            self.line(line, "cyan")

    def table(self, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        widths = [max(map(len, column)) for column in zip(header, *rows)]
        for number, row in enumerate([header, *rows]):
            cells = [row[0].ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(row[1:], widths[1:]))]
            self.line("  " + "  ".join(cells).rstrip(), "dim" if number == 0 else "")
