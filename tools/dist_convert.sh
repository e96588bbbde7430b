#!/usr/bin/env bash
if [ $# -lt 2 ]; then
    echo "usage: [NNODES=1 NODE_RANK=0 MASTER_ADDR=127.0.0.1 PORT=29500] $0 RUN PROCESSES [convert.py's flags]" >&2
    exit 2
fi
exec bash "$(dirname "$0")/launch.sh" "$2" convert.py "$1" "${@:3}"
