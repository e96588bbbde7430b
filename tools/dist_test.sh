#!/usr/bin/env bash
if [ $# -ge 2 ] && [ -d "$1" ] && [[ $2 =~ ^[0-9]+$ ]]; then # a work folder stands for both
    set -- "$1" "$@"
fi
if [ $# -lt 3 ]; then
    echo "usage: [NNODES=1 NODE_RANK=0 MASTER_ADDR=127.0.0.1 PORT=29500] $0 {RUN | CONFIG CHECKPOINT} PROCESSES [test.py's flags]" >&2
    exit 2
fi
exec bash "$(dirname "$0")/launch.sh" "$3" test.py "$1" "$2" "${@:4}"
