"""The self-contained HTML report, and the notebook display of a corpus, profile, plan or verdict."""

from __future__ import annotations

import base64
import hashlib
from functools import cache, partial
from itertools import islice

import jinja2

from preflight import __version__, files
from preflight.corpus.corpus import Corpus
from preflight.memory.profile import Profile
from preflight.planning.verdict import Verdict
from preflight.report import figures, no_plan, reasons, verdict_text, wording
from preflight.report.advice import Advice
from preflight.report.plots import memory
from preflight.report.scan_report import ScanReport
from preflight.units import format_bytes, plural, printable

LISTED_IDS = 100  # for each finding; --json has more
# The only script that the page's policy lets run. execCommand works where the clipboard API does not: over plain HTTP.
COPY_SCRIPT = """
for (const button of document.querySelectorAll("button")) {
  button.hidden = false;
  button.onclick = () => {
    getSelection().selectAllChildren(button.previousElementSibling);
    button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  };
}
"""


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("preflight.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(wording=wording, listed_ids=LISTED_IDS, version=__version__)
    environment.filters.update(printable=printable, code=lambda code: "\n".join(map(printable, code.split("\n"))))
    return environment


def write_html(report: ScanReport, path: files.PathLike) -> None:
    plan = report.plan
    page = (
        _templates()
        .get_template("report.jinja")
        .render(
            report=report,
            script=COPY_SCRIPT,
            script_hash="sha256-" + base64.b64encode(hashlib.sha256(COPY_SCRIPT.encode()).digest()).decode(),
            corpus_images=list(figures.corpus_images(report.corpus, report.dev, plan, None if plan else report.limits)),
            plan_images=list(figures.plan_images(report.advice)) if report.advice else [],
        )
    )
    with files.write_atomically(path) as file:
        file.write(page.encode("utf-8", "backslashreplace"))


def corpus_html(corpus: Corpus) -> str:
    images = list(islice(figures.corpus_images(corpus, None, None, None), 2))
    return _cell("corpus_cell", ScanReport(corpus), images)


def profile_html(profile: Profile) -> str:
    model, curve, probed = profile.model, profile.train, profile.train.probed
    rows = [
        ("Model", f"{model.name}, {model.parameters / 1e6:,.1f} M parameters" + " (a stand-in)" * model.is_stand_in),
        ("Measured on", f"{profile.device.name}, torch {profile.device.torch_version}"),
        ("Probes", f"{plural(profile.steps, 'step')}, {plural(profile.ooms, 'OOM')}"),
        ("Probed up to", f"{probed.max_cuts:,} cuts, {probed.max_seconds:.4g} s, {probed.max_tokens:,} tokens"),
        ("Between steps", format_bytes(curve.resident_bytes)),
        ("Peaks vary by", f"{curve.noise:.1%}"),
        *(("Note", reasons.note_text(note)) for note in profile.notes),
    ]
    return _cell(
        "profile_cell", rows, [figures.render(partial(memory.fit, profile), "Predicted against measured peak")]
    )


def plan_html(advice: Advice) -> str:
    """A plan that was read from a file has no corpus to draw."""
    plan = advice.plan
    corpus, dev = plan.corpus, plan.validation.corpus if plan.validation else None
    images = [] if corpus is None else list(islice(figures.corpus_images(corpus, dev, plan, None), 1))
    images += islice(figures.plan_images(advice), 1)
    if plan.profile.model.is_stand_in:
        return _cell("recommendation_cell", no_plan.stand_in(plan, ()), (), images)
    return _cell("recommendation_cell", advice.recommendation(), advice.ranked, images)


def verdict_html(verdict: Verdict, advice: type[Advice]) -> str:
    return _cell("recommendation_cell", verdict_text.recommendation(verdict, advice))


def _cell(name: str, *arguments: object) -> str:
    return str(getattr(_templates().get_template("parts.jinja").module, name)(*arguments))
