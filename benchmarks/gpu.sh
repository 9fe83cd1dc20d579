#!/usr/bin/env bash
# Proves, times or tunes the kernels on a GPU, each within 8 minutes. It installs nothing and needs no network.
# See docs/benchmarking.md, or pass --help.
#
#   benchmarks/gpu.sh prepare [3.12]                        with a network: fill .whl/ for a GPU machine
#   benchmarks/gpu.sh prove|time|nets|train|tune [OPTIONS]  on the GPU machine
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=${PYTHON:-python3}

if [[ ${1:-} == prepare ]]; then
    version=${2:-3.12}
    rm -f "$root/.whl/$version"/*.whl  # two releases of one package would be unpacked over each other
    "$python" -m pip download --dest "$root/.whl/$version" --only-binary=:all: --implementation cp \
        --python-version "$version" --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
        pydantic platformdirs tomli-w
    set -- prepare
fi

site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
shopt -s nullglob
version=$("$python" -c 'import sys; print(*sys.version_info[:2], sep=".")')
for wheel in "$root/.whl/$version"/*.whl; do
    "$python" -m zipfile --extract "$wheel" "$site"
done

# Many processes run side by side, and none has large matrices for the CPU.
export OMP_NUM_THREADS=1 PYTHONUNBUFFERED=1
PYTHONPATH="$root:$site${PYTHONPATH:+:$PYTHONPATH}" "$python" -m benchmarks.gpu "$@"
