"""Pretended GPUs with real values, which write each Triton launch to the runtime's record."""

from __future__ import annotations

from triton.runtime import KernelInterface

from mmgvt.ops.triton.launch import Resources

from . import machine_code
from .pretend import GPU, behind
from .runtime import Runtime
from .triton_costs import Launch


class RecordingGPU(GPU):
    """Runs the kernels in Triton's interpreter, and logs the variant that a real GPU would compile for each launch."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(with_values=True, runtime=runtime)

    def start_kernel(self, kernel: KernelInterface, programs: int, resources: Resources, arguments: dict) -> None:
        if self.runtime.record:
            variant = machine_code.variant(Launch(kernel, programs, resources, behind(arguments)))
            self.runtime.log('launch', gpu=self.runtime.index(), kernel=kernel.__name__, variant=variant)
        super().start_kernel(kernel, programs, resources, arguments)
