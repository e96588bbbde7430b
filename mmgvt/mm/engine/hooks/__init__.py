"""The hooks of a run. config/defaults.py writes each into the config's `default_hooks`, where None turns it off.

They share `state_of(runner)`, and work in any mmengine runner. Their priorities are numbers that fix their order,
since a saved config lists them alphabetically.
"""

from . import (
    checkpoint,
    eta,
    graceful_stop,
    model,
    preflight,
    report,
    run_record,
    run_summary,
    self_test,
    training_step,
    validation_details,
)

__all__ = [
    'checkpoint',
    'eta',
    'graceful_stop',
    'model',
    'preflight',
    'report',
    'run_record',
    'run_summary',
    'self_test',
    'training_step',
    'validation_details',
]
