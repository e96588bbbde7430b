"""Fast paths that compute several modules at once.

`describe` turns modules into typed parts, and is the only code that inspects them. Each fusion sees those parts and a
`Mode`, and either runs or gives the reason why it cannot. `plan` tries the fusions in turn, and then the modules.
"""

from .plan import PlanCache, run_blocks
from .resamplers import run_downsampler, run_stem
from .triton_probes import probes_of

__all__ = ['PlanCache', 'probes_of', 'run_blocks', 'run_downsampler', 'run_stem']
