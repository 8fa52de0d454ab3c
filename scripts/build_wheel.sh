#!/usr/bin/env bash
# Build the sdist, and a Linux wheel with this machine's libjpeg-turbo inside it.
#
# Usage: scripts/build_wheel.sh [OUT]    (default: dist)
# Needs a C compiler, libjpeg-turbo's headers and: pip install build auditwheel patchelf twine
# PYTHON names the interpreter, and JPEG_LICENSE the licence of the libjpeg-turbo that is linked.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
out=$(realpath -m "${1:-dist}")
if [[ -z ${PYTHON:-} ]]; then
    PYTHON=$(command -v "$root/.venv/bin/python" || command -v python3)
fi
PATH=$("$PYTHON" -c 'import sysconfig; print(sysconfig.get_path("scripts"))'):$PATH  # for patchelf

for known in /usr/share/doc/libjpeg{62-turbo,-turbo8}/copyright /usr/share/licenses/libjpeg-turbo/LICENSE.md; do
    if [[ -z ${JPEG_LICENSE:-} && -f $known ]]; then JPEG_LICENSE=$known; fi
done
if [[ ! -f ${JPEG_LICENSE:-} ]]; then
    echo "The wheel must carry libjpeg-turbo's licence. Set JPEG_LICENSE to that file." >&2
    exit 1
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The wheel comes from the sdist, which shows that the sdist is complete.
"$PYTHON" -m build --sdist --outdir "$work/release" "$root"
mkdir "$work/source"
tar -xzf "$work"/release/*.tar.gz -C "$work/source" --strip-components 1
{
    echo "This wheel bundles libjpeg-turbo, so it is based in part on the work of the"
    echo "Independent JPEG Group. The terms of libjpeg-turbo follow."
    echo
    cat "$JPEG_LICENSE"
} > "$work/source/LICENSE.libjpeg-turbo"
WDSLOAD_REQUIRE_KERNEL=1 "$PYTHON" -m build --wheel --outdir "$work/unbundled" "$work/source"
"$PYTHON" -m auditwheel repair --strip --wheel-dir "$work/release" "$work"/unbundled/*.whl
"$PYTHON" -m twine check --strict "$work"/release/*

mkdir -p "$out"
cp -v "$work"/release/* "$out"
