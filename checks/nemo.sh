#!/usr/bin/env bash
# checks/nemo.sh NEMO_CHECKOUT [MANIFEST]: installs NeMo into .venv/nemo, apart from the tests' packages, and runs its
# checks. The checkout (github.com/NVIDIA-NeMo/NeMo) gives the recipes and OOMptimizer, which NeMo's wheel lacks. It
# must be no newer than the wheel; commit 8cfedd72 works.
# With a manifest of lhotse cuts it also trains, on the paper GPU if that is set up, and else on a real one.
set -euo pipefail
[ -d "${1:-}/examples/asr/conf" ] || { echo "Usage: checks/nemo.sh NEMO_CHECKOUT [MANIFEST]" >&2; exit 2; }
checkout=$(realpath "$1") manifest=${2:+$(realpath "$2")}
cd "$(dirname "$0")/.."
venv=${NEMO_VENV:-.venv/nemo} paper=${PAPER_GPU_FOLDER:-$PWD/.venv/paper-gpu}
packages() { "$1/bin/python" -c 'import site; print(site.getsitepackages()[0])'; }

if [ ! -e "$venv/installed" ]; then
    "${PYTHON:-python3}" -m venv "$venv"
    # The paper GPU is built for its own CUDA build of torch, so NeMo borrows that one.
    [ ! -x "$paper/python" ] || packages "$paper/venv" > "$(packages "$venv")/paper-gpu.pth"
    "$venv/bin/pip" install --quiet "nemo_toolkit[asr]==${NEMO_VERSION:-3.0.0}" --editable .
    touch "$venv/installed"
fi

"$venv/bin/python" -m checks.nemo_export "$checkout"
"$venv/bin/python" -m checks.nemo_models "$checkout"
if [ -n "$manifest" ]; then
    python=$(realpath "$venv")/bin/python && runner=$python && [ ! -x "$paper/python" ] || runner=$paper/python
    PAPER_GPU_PYTHON=$python "$runner" -m checks.nemo_training "$checkout" "$manifest"
fi
