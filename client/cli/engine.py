"""`hotloop engine`."""

import argparse

USAGE = "hotloop engine [options]"
SUMMARY = "Not written yet."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace) -> None:
    raise NotImplementedError("hotloop engine is not written yet")
