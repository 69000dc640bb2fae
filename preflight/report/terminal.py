"""The report of ``preflight scan``: verdict, histogram, findings, and text to paste."""

from collections.abc import Sequence

from preflight.corpus.findings import Finding
from preflight.corpus.summary import Summary
from preflight.report import wording
from preflight.report.advice import Advice
from preflight.report.scan_report import ScanReport
from preflight.report.screen import Screen
from preflight.units import format_audio

BAR_WIDTH = 30


def print_scan(report: ScanReport) -> None:
    screen, advice, summary = Screen(), report.advice, report.summary
    if report.failure is not None:
        lead, _, rest = report.failure.partition(": ")
        screen.paragraph(rest, f"{lead}:", "bold red")
        screen.blank()
    if advice is not None:
        _print_plan(screen, advice, report)
    screen.paragraph(wording.corpus_sentence(summary), "Corpus:")
    _print_histogram(screen, summary)
    if advice is None:
        _print_distributions(screen, summary)
    screen.blank()
    if not report.findings and not report.dev_findings:
        screen.paragraph("none.", "Findings:")
    print_findings(screen, report.findings, dropped=len(report.dropped))
    print_findings(screen, report.dev_findings, "Dev: ")
    if advice is None:
        if report.failure is None:
            screen.blank()
            screen.paragraph("For batch settings, add --gpu N (or --cpu, or --profile FILE) and --model.")
        return
    if price := advice.price_sentence():
        screen.paragraph(price, indent="", hang="  ")
    if repair := report.fix_advice():
        screen.paragraph(repair[0])
        screen.code(repair[1])
    for number, snippet in enumerate(advice.snippets()):
        if number == 0:
            screen.blank()
        screen.paragraph("", snippet.title)
        screen.code(snippet.code)


def _print_plan(screen: Screen, advice: Advice, report: ScanReport) -> None:
    plan = advice.plan
    if plan.profile.model.is_stand_in:
        screen.paragraph("", wording.stand_in_warning(plan.profile), "bold yellow")
    state, sentence = advice.headline()
    screen.paragraph(sentence, f"{state}:", "bold green" if plan.confirmed else "bold yellow")
    for sentence in advice.details(report.dev_summary):
        screen.paragraph(sentence)
    screen.table(wording.LEVEL_COLUMNS, advice.level_rows())
    screen.blank()


def print_findings(screen: Screen, findings: Sequence[Finding], prefix: str = "", dropped: int = 0) -> None:
    for number, found in enumerate(findings):
        what, rest = wording.finding_sentences(found)
        lead = f"{prefix}{'Dropped: ' * (number < dropped)}{what}"
        screen.paragraph(rest, lead, "yellow", hang="  ")


def _print_histogram(screen: Screen, summary: Summary) -> None:
    most = max((row.cuts for row in summary.histogram), default=1)
    for row in summary.histogram:
        # A lone cut gets a mark too: it is the one that matters.
        bar = "█" * round(BAR_WIDTH * row.cuts / most) or "▏" * bool(row.cuts)
        edges = f"{row.from_seconds:.4g}" + f"–{row.to_seconds:.4g}" * (row.to_seconds > row.from_seconds)
        screen.line(f"  {edges:>11} s {bar:<{BAR_WIDTH}} {row.cuts:>10,} {format_audio(row.seconds):>10}")


def _print_distributions(screen: Screen, summary: Summary) -> None:
    if summary.seconds is not None:
        screen.blank()
        screen.table(wording.DISTRIBUTION_COLUMNS, wording.distribution_rows(summary))
        screen.paragraphs(wording.extreme_cuts(summary))
