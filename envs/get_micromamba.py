"""Install conda-forge's micromamba into the folder given, on a machine with no conda."""

import asyncio
import os
import sys

from rattler import VirtualPackage, install, solve


async def main(prefix: str) -> None:
    records = await solve(['conda-forge'], ['micromamba'], virtual_packages=VirtualPackage.detect())
    await install(records, target_prefix=prefix, show_progress=False)


if __name__ == '__main__':
    asyncio.run(main(sys.argv[1]))
    os._exit(0)  # rattler's worker threads can crash the interpreter's shutdown
