"""The import directions and rules of docs/architecture.md."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "preflight"
LEAVES = {"errors", "extras", "files", "migrations", "notes", "progress", "scripts", "token_unit", "units"}
VALUES = {"corpus", "memory", "planning"}
MAY_IMPORT = {
    **dict.fromkeys([*LEAVES, "corpus", "memory"], set()),
    "planning": {"corpus", "memory"},
    "probing": VALUES,
    "repair": VALUES,
    "samplers": VALUES | {"probing"},
    "checking": VALUES | {"probing", "samplers"},
    "report": VALUES | {"repair"},
    "integrations": VALUES | {"probing", "repair", "samplers", "checking", "report"},
}
# The methods that may reach upward when called: a plan's documented conveniences, and display.
CONVENIENCES = {"sampler", "batch_sampler", "for_trainer", "for_nemo", "_repr_html_", "__str__"}
HEAVY = {"torch", "lhotse", "transformers", "datasets", "matplotlib"}
SOURCES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path.read_text("utf-8")
    for path in PACKAGE.rglob("*.py")
}


def imports(node, inside=None):
    """Each imported module, and the function that it is imported in; those only for the type checker are left out."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import):
            yield from ((alias.name, inside) for alias in child.names)
        elif isinstance(child, ast.ImportFrom):
            for alias in child.names:
                whole = f"{child.module}.{alias.name}"
                yield whole if whole.removeprefix("preflight.") in SOURCES else child.module, inside
        elif not (isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"):
            yield from imports(child, inside or (child.name if isinstance(child, ast.FunctionDef) else None))


OWN_IMPORTS = {
    module: {
        name.removeprefix("preflight.")
        for name, inside in imports(ast.parse(source))
        if name.startswith("preflight.") and not (inside in CONVENIENCES and module.split(".")[0] in VALUES)
    }
    for module, source in SOURCES.items()
}


def within(*folders):
    return [module for module in SOURCES if module.split(".")[0] in folders]


@pytest.mark.parametrize("folder", sorted(MAY_IMPORT))
def test_folders_import_in_one_direction(folder):
    for module in within(folder):
        assert {name.split(".")[0] for name in OWN_IMPORTS[module]} <= MAY_IMPORT[folder] | LEAVES | {folder}, module


def test_there_is_no_import_circle():
    assert set(graphlib.TopologicalSorter(OWN_IMPORTS).static_order()) >= set(SOURCES)


def test_integrations_never_import_each_other():
    for module in within("integrations"):
        used = {name.split(".")[1] for name in OWN_IMPORTS[module] if name.startswith("integrations.")}
        assert used <= set(module.split(".")[1:2]), module


def test_the_core_has_no_name_for_one_framework():
    for module in within("memory", "planning", "probing", "report"):
        nodes = ast.walk(ast.parse(re.sub(r"(?s)    def for_(trainer|nemo)\(.*?(?=    def )", "", SOURCES[module])))
        names = {getattr(node, field, "") for node in nodes for field in ("id", "attr", "arg")}
        assert not [name for name in names if re.search("^(trainer|recipe)$|icefall|nemo|lightning|^hf", name or "")], (
            module
        )


def test_light_folders_import_nothing_heavy():
    for module in within(*VALUES, *LEAVES, "cli"):
        at_top = {name.split(".")[0] for name, inside in imports(ast.parse(SOURCES[module])) if inside is None}
        assert not at_top & HEAVY, module


def test_every_public_name_resolves():
    import preflight

    assert all(getattr(preflight, name) is not None for name in dir(preflight))
