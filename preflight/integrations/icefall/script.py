"""Where things are in a recipe's ``train.py``, so that advice can name lines. The file is parsed, never run."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from preflight.report.recommendation import Edit

OOM_CHECKS = ("scan_pessimistic_batches_for_oom", "preflight.icefall.check", "preflight.icefall.sampler")
STATE = "sampler_state_dict"
NEARBY = ["zipformer/train.py", "*/train.py", "ASR/zipformer/train.py", "ASR/*/train.py", "../zipformer/train.py"]
NEARBY += ["../../zipformer/train.py", "egs/librispeech/ASR/zipformer/train.py", "egs/*/*/zipformer/train.py"]


@dataclass(frozen=True)
class Place:
    """Some lines of ``run``, or the gap before one."""

    edit: Edit
    indent: str
    variable: str = ""  # that is assigned there
    code: str = ""
    is_nested: bool = False  # under an if

    def __str__(self) -> str:
        first, count = self.edit.first_line, self.edit.lines
        return f"lines {first} to {first + count - 1}" if count > 1 else f"line {first}"


class Script:
    """Every answer is None, or empty, where the file is gone or is not laid out as icefall's recipes are."""

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            self._tree = ast.parse(Path(path).read_bytes())
        except (OSError, SyntaxError, ValueError):
            self._tree = ast.Module([], [])
        self._functions = {node.name: node for node in ast.walk(self._tree) if isinstance(node, ast.FunctionDef)}
        self._run = self._functions["run"].body if "run" in self._functions else []

    @property
    def is_recipe(self) -> bool:
        return {"run", "compute_loss"} <= self._functions.keys()

    def default(self, flag: str) -> str | None:
        for call in _calls(self._tree):
            if call.args and getattr(call.args[0], "value", None) == flag:
                return next((str(getattr(k.value, "value", "")) for k in call.keywords if k.arg == "default"), None)
        return None

    def length_filter(self, loader: str) -> Place | None:
        """The line that filters, by their lengths, the cuts of ``train_dl`` or ``valid_dl``."""
        made = self.before_loader(loader)
        statements = [node for top in self._run for node in ([top, *top.body] if isinstance(top, ast.If) else [top])]
        for node in reversed(statements if made else []):
            if (found := re.fullmatch(r"(\w+) = \1\.filter\((.+)\)", ast.unparse(node))) and made:
                test = ast.unparse(self._functions[found[2]]) if found[2] in self._functions else found[2]
                if found[1] == made.variable and re.search(r"\.(duration|num_frames)\b", test):
                    return self._place(node, found[1])
        return None

    def before_loader(self, loader: str) -> Place | None:
        """The gap before ``train_dl`` or ``valid_dl`` is made, with the variable that holds its cuts."""
        node = self._assignment(loader)
        for call in _calls(node) if node else ():
            cuts = next((name.id for arg in call.args for name in ast.walk(arg) if isinstance(name, ast.Name)), "")
            if node and "cuts" in cuts:
                return self._place(node, cuts, lines=0)
        return None

    def state_loading(self) -> Place | None:
        """The statement that hands a checkpoint's state to the stock sampler, and its code without that."""
        node = self._assignment("train_dl")
        if node is None or STATE not in ast.unparse(node):
            return None
        return self._place(node, code=re.sub(rf"\b{STATE}\b(?!=)", "None", ast.unparse(node)))

    def oom_check(self) -> Place | None:
        """The check that runs before training or, where there is none, the gap after the last loader is made."""
        for node in self._run:
            if any(ast.unparse(call.func) in OOM_CHECKS for call in _calls(node)):
                return self._place(node)
        loaders = [node for node in map(self._assignment, ("train_dl", "valid_dl")) if node]
        last = max(loaders, key=lambda node: node.lineno, default=None)
        if last is None:
            return None
        return Place(Edit(self.path, (last.end_lineno or last.lineno) + 1, 0), " " * last.col_offset)

    def has(self, variable: str) -> bool:
        return not self._run or any(getattr(n, "id", None) == variable for node in self._run for n in ast.walk(node))

    def loss_arguments(self) -> list[str]:
        """The variables of ``run`` that ``compute_loss`` takes, beyond those that every recipe has."""
        function = self._functions.get("compute_loss")
        names = [argument.arg for argument in function.args.args] if function else ["sp"]
        return [name for name in names if name not in ("params", "model", "batch", "is_training") and self.has(name)]

    def _assignment(self, variable: str) -> ast.stmt | None:
        def assigns(node: ast.AST) -> bool:
            return isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == variable

        return next((node for node in self._run if assigns(node)), None)

    def _place(self, node: ast.stmt, variable: str = "", code: str = "", lines: int | None = None) -> Place:
        count = (node.end_lineno or node.lineno) - node.lineno + 1 if lines is None else lines
        return Place(Edit(self.path, node.lineno, count), " " * node.col_offset, variable, code, node not in self._run)


def _calls(tree: ast.AST) -> Iterator[ast.Call]:
    return (node for node in ast.walk(tree) if isinstance(node, ast.Call))


def nearby_recipe(manifest: str) -> str | None:
    """The folder of the recipe whose data this is, or else of one near the current folder; Zipformer's by choice."""
    homes = [Path(os.path.relpath(home)) for home in Path(manifest).absolute().parents[:4]]
    searches = [(Path(), "train.py"), *((home, "zipformer/train.py") for home in homes)]
    for folder, pattern in (*searches, *((Path(), pattern) for pattern in NEARBY)):
        for path in sorted(folder.glob(pattern)):
            if Script(str(path)).is_recipe:
                return str(path.parent)
    return None
