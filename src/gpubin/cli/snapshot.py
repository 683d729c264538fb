"""Write a baseline for `gpubin diff`: a small, deterministic file that is fit to commit."""

import argparse

from gpubin.analysis.snapshot.snapshot import snapshot
from gpubin.cli import common

EXAMPLES = ["gpubin snapshot dist/*.whl -o gpu-baseline.json"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_one_file(parser)


def run(args: argparse.Namespace) -> int:
    return common.write_one_file(args, snapshot)
