"""`mmgvt configs`, which prints the folder of the shipped configs, and their names."""

import argparse


def run(args: argparse.Namespace) -> None:
    from ..mm.config import SHIPPED, shipped_configs

    print('\n  '.join([f'In {SHIPPED}:', *(str(path.relative_to(SHIPPED)) for path in shipped_configs())]))
