"""Fast paths that compute several modules at once.

`describe` turns modules into typed parts, and is the only code that inspects them. Each fusion sees those parts and a
`Mode`, and either runs or gives the reason why it cannot. `plan` tries the fusions in turn, and then the modules.
"""

from .cpu_blocks import CpuBlocks
from .plan import PlanCache, run_blocks
from .resamplers import FUSED, MERGED, MERGING, run_downsampler, run_stem
from .triton_probes import probes_of

# In eager inference, these compute only in steps that `ops.cpu.replay` records. The last two are an output norm's path,
# and the note that autocast was switched off.
REPLAYABLE_PATHS = {CpuBlocks.name, FUSED, MERGED, MERGING, 'cpu', 'float32'}

__all__ = ['REPLAYABLE_PATHS', 'PlanCache', 'probes_of', 'run_blocks', 'run_downsampler', 'run_stem']
