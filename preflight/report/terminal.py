"""The report of ``preflight scan``: the recommendation, then the data, then with ``details`` everything else."""

from collections.abc import Sequence

from preflight.corpus.findings import Finding
from preflight.corpus.summary import Summary
from preflight.report import text, wording
from preflight.report.scan_report import ScanReport
from preflight.report.screen import Screen
from preflight.units import format_audio

BAR_WIDTH = 30


def print_scan(report: ScanReport, details: bool = False) -> None:
    screen, summary, is_planned = Screen(), report.summary, report.advice is not None
    screen.recommendation(report.recommendation, brief=bool(report.invocation) and not details)
    screen.blank()
    screen.paragraph(wording.corpus_sentence(summary, report.noun), "Data:")
    _print_histogram(screen, summary)
    if details or report.recommendation.state == "scanned":
        _print_distributions(screen, summary)
    findings = report.findings if details else report.other_findings
    dev_findings = report.dev_findings[len(report.dev_dropped) * (is_planned and not details) :]
    if findings or dev_findings:
        screen.blank()
    _print_findings(screen, findings, "", report.noun, whole=details or not is_planned)
    _print_findings(screen, dev_findings, "Dev: ", report.noun, whole=details or not is_planned)
    if rows := wording.option_rows(report.options):
        screen.blank()
        screen.table(wording.OPTION_COLUMNS, rows)
    if is_planned and details:
        _print_details(screen, report)
    elif is_planned and report.invocation:
        screen.lines(text.wrapped("More: --details, or --html FILE for plots.", screen.width, "dim"))


def _print_details(screen: Screen, report: ScanReport) -> None:
    screen.blank()
    for sentence in report.details:
        screen.paragraph(sentence)
    for option in report.further_options:
        screen.blank()
        screen.paragraph("", f"With {option.title}:")
        screen.lines(text.numbered(option.steps, screen.width))


def _print_findings(screen: Screen, findings: Sequence[Finding], prefix: str, noun: str, whole: bool) -> None:
    for found in findings:
        what, rest = wording.finding_sentences(found, 2 if whole else 1, noun)
        screen.paragraph(rest, prefix + what, "yellow", hang="  ")


def _print_histogram(screen: Screen, summary: Summary) -> None:
    most = max((row.cuts for row in summary.histogram), default=1)
    for row in summary.histogram:
        # A lone cut gets a mark too: it is the one that matters.
        bar = "█" * round(BAR_WIDTH * row.cuts / most) or "▏" * bool(row.cuts)
        edges = f"{row.from_seconds:.4g}" + f"–{row.to_seconds:.4g}" * (row.to_seconds > row.from_seconds)
        screen.lines([text.Line(f"  {edges:>11} s {bar:<{BAR_WIDTH}} {row.cuts:>10,} {format_audio(row.seconds):>10}")])


def _print_distributions(screen: Screen, summary: Summary) -> None:
    if summary.seconds is not None:
        screen.blank()
        screen.table(wording.DISTRIBUTION_COLUMNS, wording.distribution_rows(summary))
        screen.paragraphs(wording.extreme_cuts(summary))
