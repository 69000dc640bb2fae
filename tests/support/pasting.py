"""Following a recommendation's steps, as a user would."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path


def first_lines(result, count=15):
    return " ".join(" ".join(result.stdout.splitlines()[:count]).split())


def recommended(cli, *arguments):
    """The recommendation in --json, checked against the printed report where that takes no second calibration."""
    arguments = list(map(str, arguments))
    end = arguments.index("--") if "--" in arguments else len(arguments)
    found = json.loads(cli(*arguments[:end], "--json", *arguments[end:]).stdout)["recommendation"]
    if "--cpu" not in arguments:
        printed = cli(*arguments).stdout
        assert all(step["code"] in printed for step in found["steps"] if step["language"] != "sh")
    return found


def words_of(command):
    return shlex.split(command.replace("\\\n", ""))


def follow(steps, cli=None, scope=None):
    """Edits are made, commands run in a shell (preflight's through ``cli``), and Python runs in ``scope``."""
    for step in steps:
        if edit := step["edit"]:
            lines = Path(edit["path"]).read_text().split("\n")
            lines[edit["first_line"] - 1 : edit["first_line"] - 1 + edit["lines"]] = step["code"].splitlines()
            Path(edit["path"]).write_text("\n".join(lines))
        elif step["language"] == "python":
            exec(step["code"], scope)
        elif step["code"].startswith("preflight "):
            result = cli(*words_of(step["code"])[1:])
            assert result.exit_code == 0, result.output
        elif not step["code"].startswith("pip "):
            path = {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}
            done = subprocess.run(["sh", "-c", step["code"]], capture_output=True, text=True, env=os.environ | path)
            assert done.returncode == 0, done.stderr
    return scope
