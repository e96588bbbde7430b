#!/usr/bin/env bash
# launch.sh PROCESSES SCRIPT [ARGUMENT...]: what the dist_*.sh scripts share.
set -euo pipefail
tools=$(cd "$(dirname "$0")" && pwd)
if ! [[ $1 =~ ^[1-9][0-9]*$ ]]; then
    echo "The number of processes must be a positive integer, not '$1'" >&2
    exit 2
fi
has() { # has PACKAGE PYTHON
    "$2" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec(sys.argv[1]))' "$1" 2>/dev/null
}

# $PYTHON if it is set, else the active environment if it has mmengine, else the one that `make env` built.
python=${PYTHON:-}
built=$tools/../.envs/current/bin/python
if [ -z "$python" ] && [ -x "$built" ] && ! has mmengine python3; then
    python=$built
fi
if [ -z "$python" ]; then
    python=python3
elif found=$(command -v "$python"); then
    # As if it were activated, so that the ranks find that environment's programs, such as its compiler.
    PATH=$(cd "$(dirname "$found")" && pwd):$PATH
else
    echo "PYTHON=$python is not a program" >&2
    exit 2
fi
if ! has torch "$python"; then
    echo "$python has no torch. Run \`make env\` in a clone of mmgvt, or set PYTHON to an environment's python." >&2
    exit 2
fi
exec "$python" -m torch.distributed.run \
    --nnodes "${NNODES:-1}" --node_rank "${NODE_RANK:-0}" --nproc_per_node "$1" \
    --master_addr "${MASTER_ADDR:-127.0.0.1}" --master_port "${PORT:-29500}" \
    "$tools/$2" --launcher pytorch "${@:3}"
