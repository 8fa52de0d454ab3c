#!/usr/bin/env bash
# Set up, with the C kernel and a real S3 server, then run the tests. Arguments go to pytest.
# With --quick first, only the tests of the core run, in under a minute.
set -euo pipefail
cd "$(dirname "$0")/.."

has_jpeg_headers() {
    printf '#include <stdio.h>\n#include <jpeglib.h>\n' | cc ${CFLAGS:-} -E - >/dev/null 2>&1
}

# from_conda FOLDER PROGRAM PACKAGE
from_conda() {
    if [ -x ".tools/$1/bin/$2" ] || command -v "$2" >/dev/null; then return; fi
    for installer in micromamba mamba conda; do
        if command -v "$installer" >/dev/null; then
            "$installer" create --yes --quiet --prefix "$PWD/.tools/$1" --channel conda-forge "$3"
            return
        fi
    done
    echo "$2 is missing, so its tests will skip. Install micromamba and run this again." >&2
}

if ! has_jpeg_headers && [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    apt-get update -qq && apt-get install -y -qq gcc libjpeg-dev
fi
if ! has_jpeg_headers; then
    echo "The tests need a C compiler and libjpeg-turbo: apt install gcc libjpeg-dev" >&2
    exit 1
fi

from_conda s3 weed seaweedfs
docker compose version >/dev/null 2>&1 || from_conda compose docker-compose docker-compose
WDSLOAD_REQUIRE_KERNEL=1 scripts/setup.sh test
if [ "${1:-}" = --quick ]; then
    shift
    set -- "$@" @tests/quick.txt
fi
# One more than the cores, since many tests wait on a server or a clock. Each takes 1 GB.
cores=$(getconf _NPROCESSORS_ONLN)
PATH="$PWD/.venv/bin:$PATH" exec pytest -n $((cores < 8 ? cores + 1 : 8)) --dist loadfile "$@"
