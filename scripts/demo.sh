#!/usr/bin/env bash
# Set up, then pack a small made-up dataset and train on it.
set -euo pipefail
cd "$(dirname "$0")/.."

echo "Installing into .venv (the first time, torch takes some minutes)"
scripts/setup.sh
.venv/bin/wdsload demo "$@"
