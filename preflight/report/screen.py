"""Printing to a terminal. Text is never read as markup, and control characters are spelled out."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

from preflight.report import text
from preflight.report.recommendation import Recommendation
from preflight.units import printable

MAX_WIDTH = 100


class Screen:
    def __init__(self) -> None:
        self._console = Console(soft_wrap=True, highlight=False, markup=False, emoji=False)
        self.width = max(min(self._console.width, MAX_WIDTH), 40) - 1

    def blank(self) -> None:
        self._console.print()

    def lines(self, lines: Iterable[text.Line]) -> None:
        for line in lines:
            self._console.print(Text(printable(line.text), line.style))

    def recommendation(self, recommendation: Recommendation, brief: bool = False) -> None:
        self.lines(text.lines(recommendation, self.width, brief))

    def paragraph(self, words: str, lead: str = "", style: str = "bold", hang: str = "") -> None:
        """``lead`` is a start of the text that is set in ``style``."""
        rows = text.wrapped(f"{lead} {words}".strip(), self.width, rest=hang)
        shown = Text("\n".join(row.text for row in rows))
        shown.stylize(style, 0, len(printable(lead)))
        self._console.print(shown)

    def paragraphs(self, paragraphs: Iterable[tuple[str, str]]) -> None:
        """Pairs of a lead and a text."""
        for lead, words in paragraphs:
            self.paragraph(words, lead, hang="  ")

    def table(self, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        widths = [max(map(len, column)) for column in zip(header, *rows)]
        for number, row in enumerate([header, *rows]):
            cells = [row[0].ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(row[1:], widths[1:]))]
            self.lines([text.Line("  " + "  ".join(cells).rstrip(), "dim" if number == 0 else "")])
