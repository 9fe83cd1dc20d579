#!/usr/bin/env bash
# Checks every kernel family on a GPU, then times the layer suite and ResNet-50 beside cuDNN, within 8 minutes.
# It installs nothing and needs no network. See docs/benchmarking.md, or pass --help.
#
#   benchmarks/gpu.sh --download [3.12]   with a network: fetch wheels that a GPU machine may lack into .whl/
#   benchmarks/gpu.sh [OPTIONS]           on the GPU machine
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=${PYTHON:-python3}

if [[ ${1:-} == --download ]]; then
    version=${2:-3.12}
    rm -f "$root/.whl/$version"/*.whl  # two releases of one package would be unpacked over each other
    exec "$python" -m pip download --dest "$root/.whl/$version" --only-binary=:all: --implementation cp \
        --python-version "$version" --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
        pydantic platformdirs tomli-w
fi

site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
shopt -s nullglob
version=$("$python" -c 'import sys; print(*sys.version_info[:2], sep=".")')
for wheel in "$root/.whl/$version"/*.whl; do
    "$python" -m zipfile --extract "$wheel" "$site"
done

PYTHONPATH="$root:$site${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1 "$python" -m benchmarks.gpu "$@"
