"""The import directions of docs/architecture.md."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "preflight"
FOLDERS = {"corpus", "memory", "planning", "probing", "repair", "frameworks", "report", "cli"}
MAY_IMPORT = {
    "corpus": set(),
    "memory": set(),
    "planning": {"corpus", "memory"},
    "probing": {"corpus", "memory", "planning"},
    "repair": {"corpus", "memory", "planning"},
}
HEAVY = {"torch", "lhotse", "transformers", "datasets", "matplotlib"}


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def folders(names):
    return {name[1] for name in names if name[0] == "preflight"} & FOLDERS


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_folders_import_in_one_direction(folder):
    for path in (PACKAGE / folder).rglob("*.py"):
        tree, allowed = ast.parse(path.read_text(encoding="utf-8")), MAY_IMPORT[folder] | {folder}
        assert folders(imports(tree.body)) <= allowed, path
        # Thin convenience methods may reach the sampler and the renderers when called.
        assert folders(imports(ast.walk(tree))) <= allowed | {"frameworks", "report"}, path


@pytest.mark.parametrize("folder", ["corpus", "memory", "planning", "cli"])
def test_light_folders_import_nothing_heavy(folder):
    for path in (PACKAGE / folder).rglob("*.py"):
        assert not {name[0] for name in imports(ast.parse(path.read_text(encoding="utf-8")).body)} & HEAVY, path


def test_every_public_name_resolves():
    import preflight

    assert all(getattr(preflight, name) is not None for name in dir(preflight))
