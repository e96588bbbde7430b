#!/usr/bin/env bash
# Builds .envs/upstream from upstream.yml and upstream.txt. Only conda-forge has that stack's mmcv prebuilt.
set -euo pipefail
cd "$(dirname "$0")/.."
prefix=$PWD/.envs/upstream
export PYTHONNOUSERSITE=1 PIP_ROOT_USER_ACTION=ignore

installer=$(command -v micromamba || command -v mamba || command -v conda) || {
    echo "STACK=upstream needs micromamba, mamba or conda on PATH. Install one, or leave STACK out to use PyPI." >&2
    exit 1
}
echo "Building $prefix with $installer (a few minutes, and about 4 GB)"
rm -rf "$prefix"
if [ "$(basename "$installer")" = micromamba ]; then
    "$installer" create --yes --quiet --prefix "$prefix" --file envs/upstream.yml
else
    "$installer" env create --quiet --prefix "$prefix" --file envs/upstream.yml
fi
if ! command -v c++ >/dev/null; then
    "$installer" install --yes --quiet --prefix "$prefix" --override-channels -c conda-forge cxx-compiler
fi
"$prefix/bin/python" -m pip install --quiet -r envs/upstream.txt
