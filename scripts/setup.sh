#!/usr/bin/env bash
# Makes .venv and installs preflight into it, with the extras given ("dev", say). Does nothing if that is done.
# PYTHON picks the interpreter, and PINS the versions of torch and lhotse.
set -euo pipefail
cd "$(dirname "$0")/.."

extras=${1:-}
pins=${PINS:-torch==2.13.0}
stamp=.venv/installed-${extras:-plain}
wanted=$(cksum < pyproject.toml; echo "$pins $PWD")
[ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ] && exit 0

echo "Setting up .venv; the first time takes a few minutes." >&2
[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
# shellcheck disable=SC2086
.venv/bin/pip install --quiet $pins --editable ".${extras:+[$extras]}"
echo "$wanted" > "$stamp"
