"""`mmgvt doctor`, whose exit status is 1 if it finds a problem."""

import argparse

from .. import api


def run(args: argparse.Namespace) -> int:
    return 1 if api.doctor() else 0
