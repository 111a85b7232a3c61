"""`hotloop run-batch`."""

import argparse

USAGE = "hotloop run-batch [options]"
SUMMARY = "Not written yet."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace) -> None:
    raise NotImplementedError("hotloop run-batch is not written yet")
