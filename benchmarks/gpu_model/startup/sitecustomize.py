"""Python runs this as it starts, if this folder is on PYTHONPATH. It gives the process the pretended GPUs."""

import os
import runpy
import sys
import traceback
from importlib.machinery import PathFinder
from pathlib import Path

HERE = Path(__file__).resolve().parent
# Launchers, spawned workers and their helpers, and the look for a package in tools/launch.sh
_NEED_NO_GPU = ('torch.distributed.run', 'from multiprocessing.', 'import importlib.util as u, sys;')

_hidden = PathFinder.find_spec('sitecustomize', [path for path in sys.path if Path(path).resolve() != HERE])
if _hidden:
    runpy.run_path(_hidden.origin)

if not any(word.startswith(_NEED_NO_GPU) for word in sys.orig_argv):
    try:
        sys.path.append(str(HERE.parents[1]))
        from gpu_model.rehearsal import Rehearsal

        Rehearsal.inherited().start()
    except Exception:  # Python would only print it, and run the command on the CPU
        traceback.print_exc()
        os._exit(1)
