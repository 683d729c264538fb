"""The `find` command that `check` prints, on the records of published packages and on built wheels."""

import pytest

import gpubin
from gpubin.analysis.check.answer import Question, answer
from gpubin.analysis.check.passes import judge
from gpubin.model import Gpu
from tests.support import stored
from tests.support.cli import run
from tests.support.publishing import for_gpus


@pytest.mark.parametrize(
    ("name", "gpu", "driver", "start"),
    [
        ("torch-cuda13", "1080ti", None, "gpubin find torch --gpu 1080ti --python"),
        ("torch-cuda13", "a100", 570, "gpubin find torch --gpu a100 --driver 570 --python"),
        ("jax", "v100", None, "gpubin find 'jax[cuda12]' --gpu v100 --python"),
        ("tensorflow", "v100", None, "gpubin find 'tensorflow[and-cuda]' --gpu v100 --python"),
        ("windows-torch", "k80", None, "gpubin find bitsandbytes --gpu k80 --platform win_amd64"),
        ("vllm-0.18", "1080ti", None, "gpubin find vllm --gpu"),
        ("onnxruntime", "1080ti", None, "gpubin find 'onnxruntime-gpu[cuda,cudnn]' --gpu"),
    ],
)
def test_published_environments(name, gpu, driver, start):
    assert next(one.find for one in stored.judged(name, gpu, driver).findings if one.find).startswith(start)


def test_pip_is_not_offered_for_what_conda_installed():
    findings = stored.judged("conda-pytorch", "k80").findings
    assert findings and not any(finding.find for finding in findings)


def test_a_gpu_of_this_machine_that_the_tables_lack():
    records, gpus = stored.records("torch-cuda13"), [Gpu("NVIDIA Graphics Device", "nvidia", "6.1", driver=580)]
    result, _ = answer(records, judge(records, gpus), Question(gpus, are_named=True))
    assert "--gpu 6.1 --driver 580" in result.findings[0].find


def test_a_wheel_and_a_library(start, tmp_path):
    shelf = start()
    wheel = shelf.folder / shelf.publish("my-net==1.0", for_gpus(80), tag="cp310-cp310-win_amd64")
    assert (
        "to find: gpubin find my-net --gpu t4 --python 3.10 --platform win_amd64\n"
        in run("check", wheel, "--gpu=t4").out
    )
    assert [row.find for row in gpubin.check(wheel, "a100").rows] == [None]
    assert [row.find for row in gpubin.check(for_gpus(80)["lib.so"], "t4").rows] == [None]
