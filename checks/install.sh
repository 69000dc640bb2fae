#!/usr/bin/env bash
# Installs the last commit from a built wheel and from a git URL, and runs the main job outside the checkout.
# The dependencies are those of .venv.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh dev
checkout=$PWD python=$PWD/.venv/bin/python work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

git clone --quiet . "$work/clone"
"$python" -m pip wheel --quiet --no-deps --wheel-dir "$work" "$work/clone"
cd "$work"
for source in "$work"/*.whl "git+file://$checkout"; do
    rm -rf site
    "$python" -m pip install --quiet --no-deps --target site "$source"
    PYTHONPATH=site "$python" -c "import preflight; assert '/site/' in preflight.__file__, preflight.__file__"
    PYTHONPATH=site site/bin/preflight scan "$checkout/examples/cuts.jsonl.gz" --cpu --memory 12MiB \
        --html report.html --json > report.json
    grep -m 1 '"confirmed": true' report.json
done
