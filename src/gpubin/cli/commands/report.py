"""Write one HTML page that needs no network: the summary, GPU verdicts, a size treemap and every kernel."""

from functools import partial

from gpubin.analysis.report.report import report
from gpubin.cli import common

EXAMPLES = ["gpubin report dist/*.whl -o gpu-report.html"]

add_arguments = common.add_one_file
run = partial(common.write_one_file, report)
