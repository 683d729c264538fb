"""Write one HTML page that needs no network: the summary, GPU verdicts, a size treemap and every kernel."""

import argparse

from gpubin.analysis.report.report import report
from gpubin.cli import common

EXAMPLES = ["gpubin report dist/*.whl -o gpu-report.html"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_one_file(parser)


def run(args: argparse.Namespace) -> int:
    return common.write_one_file(args, report)
