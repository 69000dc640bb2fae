"""Plots, notebook display and the HTML report."""

import os
import re
import shutil
import subprocess
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from builders import Cost, MiB, cut_dict, cut_set, heavy_tailed, sentence, spoken, write
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

import preflight
from preflight import plots

MARKUP = "<img src=x onerror=\"document.title='ran'\"></li><script>document.title='ran'</script>&amp;$x^$"
PROFILE = Cost().profile(64 * MiB, preflight.Limits(max_tokens=2000, frames=preflight.FrameRule(stride=2)))
CORPORA = {
    "tailed": [*spoken(heavy_tailed(500)), *(cut_dict(f"{MARKUP}{n}", 162.26, sentence(90)) for n in range(3))],
    "fixed": [cut_dict(str(n), 10.0, features=False) for n in range(50)],
    "one": spoken([4.0]),
    "faulty": [*spoken([2.0, 3.0]), cut_dict("nan", float("nan"), "a"), cut_dict("zero", 0, "a")],
}


def axes():
    return Figure().subplots()


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
@pytest.mark.parametrize("name", CORPORA)
def test_every_plot_draws_and_returns_its_axes(name):
    corpus = preflight.scan(cut_set(CORPORA[name]))
    plan = preflight.plan(corpus, PROFILE)
    drawings = [(plots.density, corpus, plan), (plots.fit, PROFILE), (plots.breakdown, plan), (plots.prices, plan)]
    for column in ("seconds", "frames", "tokens", "tokens_per_second"):
        drawings.append(
            (plots.histogram, {"train": corpus, MARKUP: corpus}, column, "hours" if name == "one" else "cuts")
        )
    for draw, *arguments in drawings:
        ax = axes()
        assert draw(*arguments, ax=ax) is ax
        FigureCanvasAgg(ax.figure).draw()
    for value in (corpus, PROFILE, plan):
        assert "<table" in value._repr_html_() and 'src="data:image/png' in value._repr_html_()
        assert "<script" not in value._repr_html_()


@pytest.mark.parametrize("by", ["cuts", "hours"])
def test_one_long_cut_among_two_million_is_visible(by):
    small = preflight.scan(cut_set(spoken([1.0])))
    seconds = np.append(np.random.default_rng(0).uniform(1, 20, 2_000_000), 162.26)
    ax = plots.histogram(replace(small, seconds=seconds), by=by, ax=axes())
    heights, edges, baseline = ax.patches[0].get_data()
    assert heights[heights > baseline].sum() == pytest.approx(len(seconds) if by == "cuts" else seconds.sum() / 3600)
    (left, bottom), (right, top) = ax.transData.transform([(edges[-2], baseline), (edges[-1], heights[-1])])
    assert edges[-1] == pytest.approx(162.26) and right - left > 4 and top - bottom > 12


def test_limits_are_drawn_where_the_plan_has_them():
    corpus = preflight.scan(cut_set(CORPORA["tailed"]))
    plan = preflight.plan(corpus, PROFILE, min_cut_seconds=1)
    lines = {line.get_label(): line.get_xdata()[0] for line in plots.histogram(corpus, plan=plan, ax=axes()).lines}
    assert lines.pop("your min: 1 s") == 1
    assert plan.max_cut_seconds <= lines.popitem()[1] < 162.26
    bars = plots.breakdown(plan, ax=axes()).patches
    assert sum(bar.get_width() for bar in bars) == pytest.approx(1, abs=0.002)


def test_the_cuts_that_do_not_fit_are_marked_and_the_worst_named_clear_of_each_other():
    cuts = [*spoken(heavy_tailed(2000, longest=20)), cut_dict("lecture", 300.0, sentence(1500))]
    corpus = preflight.scan(cut_set([*cuts, cut_dict("crammed", 0.5, sentence(200)), cut_dict("dull", 250.0, "a b")]))
    ax = plots.density(corpus, preflight.plan(corpus, PROFILE), ax=axes())
    renderer = FigureCanvasAgg(ax.figure).get_renderer()
    ax.figure.draw(renderer)
    (marks,) = (line for line in ax.lines if line.get_label() == "left out")
    assert sorted(marks.get_xdata()) == [0.5, 250, 300] and ax.get_title("left") == "3 of 2,003 cuts left out"
    assert {text.get_text().split()[0] for text in ax.texts} == {"lecture", "crammed", "dull"}
    boxes = [text.get_bbox_patch().get_window_extent(renderer) for text in ax.texts]
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
    assert not ax.get_legend().get_window_extent(renderer).overlaps(ax.bbox)


def test_a_loaded_plan_and_a_verdict_display_and_columns_come_as_a_frame(tmp_path):
    pytest.importorskip("pandas")
    corpus = preflight.scan(cut_set(CORPORA["tailed"]))
    preflight.plan(corpus, PROFILE).to_file(tmp_path / "plan.json")
    assert "plan.sampler" in preflight.Plan.from_file(tmp_path / "plan.json")._repr_html_()
    page = preflight.check(corpus, PROFILE, preflight.SamplerSettings(max_duration=200))._repr_html_()
    assert "Unsafe" in page and "<img" not in page
    assert corpus.to_pandas().set_index("id").loc[f"{MARKUP}0", ["seconds", "frames"]].tolist() == [162.26, 16226]


@pytest.fixture
def page(cli, tmp_path):
    PROFILE.to_file(tmp_path / "p.json")
    manifest = write(tmp_path / "<b>cuts.jsonl", CORPORA["tailed"])
    result = cli(
        "scan", manifest, "--dev", manifest, "--profile", tmp_path / "p.json", "--html", tmp_path / "report.html"
    )
    assert result.exit_code == 0
    return tmp_path / "report.html"


def test_the_report_is_one_small_file(page):
    text = page.read_text(encoding="utf-8")
    assert len(text) < 1_000_000 and not re.search(r"https?:|<link|<b>cuts", text) and text.count("<script") == 1
    assert "not confirmed by a run" in text and "--max-duration" in text and "plan.sampler" in text


PROBE = """<iframe src="report.html" style="width: {width}px; height: 900px; border: 0" onload="
const page = this.contentDocument;
const button = page.querySelector('.steps button');
button.click();
document.body.textContent = JSON.stringify([page.title, [...page.images].map(image => image.naturalWidth > 0),
  [...page.querySelectorAll('li')].map(item => item.textContent),
  page.documentElement.scrollWidth <= page.documentElement.clientWidth,
  button.getBoundingClientRect().bottom, page.getSelection().toString().trim(),
  button.previousElementSibling.textContent]);
"></iframe>"""


@pytest.mark.parametrize("width", [360, 1200])
def test_in_a_browser_ids_stay_text_nothing_overflows_and_the_first_step_can_be_copied(page, tmp_path, width):
    import html
    import json

    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        pytest.skip("needs Chromium on PATH")
    (tmp_path / "probe.html").write_text(PROBE.format(width=width))
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom"
    flags += " no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'browser'}"]
    dom = subprocess.run(
        [*command, (tmp_path / "probe.html").as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    found = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))
    title, images, ids, fits, button_bottom, selected, code = found
    assert title.startswith("preflight:") and images == [True] * 7
    assert f"{MARKUP}0" in ids and fits
    assert 0 < button_bottom < 700 and selected == code.strip() != ""
