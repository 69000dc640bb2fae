"""The code in the docs runs, and what they name exists. The pages on fixing and the Trainer have tests of their own."""

import re
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    return tmp_path


@pytest.mark.parametrize("page", ["docs/models.md", "docs/reference.md"])
def test_python_blocks_run(checkout, page):
    scope = {}
    for code in blocks(page, "python"):
        exec(code, scope)
    assert scope["plan"].confirmed


def test_the_notebook_runs(checkout, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.delenv("MPLBACKEND")
    notebook = nbformat.read("examples/walkthrough.ipynb", 4)
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": "examples"}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("data:image/png" in output.get("data", {}).get("text/html", "") for output in outputs) == 3
    assert any(re.search(r"\d+ batches, 14\d\d cuts", output.get("text", "")) for output in outputs)


def test_commands_in_the_docs_parse_and_every_option_is_documented():
    from preflight.cli import COMMANDS, main

    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    for name in COMMANDS:
        flags = {flag for param in main.get_command(None, name).params for flag in param.opts if flag.startswith("--")}
        assert not {flag for flag in flags if flag not in text}
        for line in re.findall(rf"^preflight {name} (.*)", text.replace("\\\n", ""), re.MULTILINE):
            assert set(re.findall(r"--[a-z-]+", line.split(" -- ")[0])) <= flags, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
