#!/usr/bin/env bash
# Run the quick tests on the oldest torch and torchvision that wdsload supports. With arguments,
# pytest gets those instead. It needs micromamba and a C compiler.
set -euo pipefail
cd "$(dirname "$0")/.."
prefix=$PWD/.tools/oldest

[ -x "$prefix/bin/python" ] || micromamba create --yes --quiet --prefix "$prefix" \
    --override-channels --channel conda-forge \
    python=3.11 pip pytorch-cpu=2.8 'torchvision=0.23=cpu*' libjpeg-turbo
export PATH=$prefix/bin:$PATH

# In a copy, so that this checkout keeps its own build of the kernel.
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -r LICENSE ./*.md pyproject.toml setup.py docs scripts tests wdsload "$copy"
ln -s "$PWD/.tools" "$copy"  # for the S3 server, if test.sh has installed it
cd "$copy"
# With the installed versions named, pip fails where it would replace them.
WDSLOAD_REQUIRE_KERNEL=1 pip install --quiet --disable-pip-version-check --editable '.[s3]' \
    'torch==2.8.*' 'torchvision==0.23.*' hypothesis psutil pytest pytest-timeout pytest-xdist
# The test of the public names would need every framework.
[ $# -gt 0 ] || set -- -q @tests/quick.txt --deselect tests/releases/test_public_api.py
pytest -n 2 --dist loadfile "$@"
