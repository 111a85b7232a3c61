"""`hotloop bench`."""

import argparse

USAGE = "hotloop bench [options]"
SUMMARY = "Not written yet."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace) -> None:
    raise NotImplementedError("hotloop bench is not written yet")
