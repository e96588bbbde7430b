"""`mmgvt doctor`."""

import argparse

from .. import api


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has no flags."""


def run(args: argparse.Namespace) -> int:
    return 1 if api.doctor() else 0
