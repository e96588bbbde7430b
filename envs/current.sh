#!/usr/bin/env bash
# Builds or updates .envs/current with uv: all of both requirements files but mmgvt, which the Makefile installs.
set -euo pipefail
cd "$(dirname "$0")/.."
prefix=$PWD/.envs/current
bootstrap=$PWD/.envs/uv

install_uv() {
    local pip=(python3 -m pip)
    if ! python3 -m pip --version >/dev/null 2>&1; then
        python3 -m venv --clear "$bootstrap/venv" >/dev/null 2>&1 || {
            echo "make env needs uv, or a python3 with pip or venv. On Debian and Ubuntu: apt install python3-venv" >&2
            exit 1
        }
        pip=("$bootstrap/venv/bin/python" -m pip)
    fi
    echo "Installing uv into $bootstrap"
    PIP_ROOT_USER_ACTION=ignore PIP_REQUIRE_VIRTUALENV=0 PIP_USER=0 \
        "${pip[@]}" install --quiet --upgrade --only-binary uv --target "$bootstrap" uv
}

uv=$(command -v uv || echo "$bootstrap/bin/uv")
[ -x "$uv" ] || install_uv

# Only a working virtual environment is kept. Earlier releases built a conda environment in this folder.
if ! { [ -f "$prefix/pyvenv.cfg" ] && "$prefix/bin/python" -c '' 2>/dev/null; }; then
    echo "Building $prefix (a few minutes, and about 6 GB)"
    rm -rf "$prefix"
    "$uv" venv --quiet --no-project --python '>=3.10,<3.14' --python-preference system "$prefix"
fi
install=("$uv" pip install --python "$prefix/bin/python" --compile-bytecode)
grep -v '^--editable' requirements.txt | "${install[@]}" --quiet --reinstall-package mmgvt-mmcv-stand-in -r -
CUDA_VISIBLE_DEVICES=-1 "${install[@]}" --quiet --no-build-isolation -r requirements-dev.txt

headers=$("$prefix/bin/python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
if ! command -v c++ >/dev/null || [ ! -f "$headers/Python.h" ]; then
    echo "Warning: the fast kernels need a C++ compiler, and on a GPU also Python's headers. Without them, plain" \
        "torch does the work. On Debian and Ubuntu: apt install g++ python3-dev, then make --always-make env" >&2
fi
