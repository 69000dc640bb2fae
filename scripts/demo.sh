#!/usr/bin/env bash
# Scans, calibrates and plans the example on the CPU. Further arguments go to preflight scan.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
exec .venv/bin/preflight scan examples/cuts.jsonl.gz --config configs/cpu-demo.yaml "$@"
