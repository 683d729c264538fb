"""Write a baseline for `gpubin diff`: a small, deterministic file that is fit to commit."""

from functools import partial

from gpubin.analysis.snapshot.snapshot import snapshot
from gpubin.cli import common

EXAMPLES = ["gpubin snapshot dist/*.whl -o gpu-baseline.json"]

add_arguments = common.add_one_file
run = partial(common.write_one_file, snapshot)
