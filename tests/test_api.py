"""The Python interface."""

import hashlib
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpubin
from tests.support.builders import cuda
from tests.support.cli import SAMPLES, rows

BOTH = SAMPLES / "minimal/both-vendors.so"


@pytest.mark.parametrize("source", [BOTH, str(BOTH), BOTH.read_bytes(), [BOTH]], ids=["path", "str", "bytes", "list"])
def test_sources(source):
    with gpubin.open(source) as binary:
        assert [obj.target for obj in binary.objects()] == ["compute_80", "sm_90", "gfx900"]
        assert [obj.kind for obj in binary.objects(target="sm_90")] == ["cubin"]
        assert [obj.target for obj in binary.objects(kind="amdgpu")] == ["gfx900"]


def test_objects_carry_the_list_fields():
    with gpubin.open(BOTH) as binary:
        for obj, row in zip(binary.objects(), rows("list", BOTH), strict=True):
            assert {field: getattr(obj, field) for field in row} == row
            assert type(obj.read()) is bytes
            assert obj.sha256() == hashlib.sha256(obj.read()).hexdigest()


def test_results_outlive_the_binary():
    with gpubin.open(SAMPLES / "minimal/bare.cubin") as binary:
        [obj] = binary.objects()
        code, kernels = obj.read(), obj.kernels(params=True)
        assert obj.kernels()[0].params is None
    assert code == (SAMPLES / "minimal/bare.cubin").read_bytes()
    assert [(param.offset, param.size) for param in kernels[0].params] == [(0, 8), (8, 4)]
    assert pickle.loads(pickle.dumps((obj.location, kernels))) == (obj.location, kernels)


def test_walking_twice_does_not_repeat_problems():
    with gpubin.open(cuda.fatbin(cuda.entry(), cuda.entry(version=0x0202))) as binary:
        assert [obj.id for obj in binary.objects()] == [obj.id for obj in binary.objects()]
        assert [problem.kind for problem in binary.problems] == ["unsupported"]


def test_objects_can_be_read_in_any_order_from_any_thread():
    with gpubin.open(SAMPLES) as binary:
        expected = [obj.read() for obj in binary.objects()]
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(lambda obj: obj.read(), list(binary.objects())[::-1])) == expected[::-1]


def test_a_missing_file_raises_our_error(tmp_path):
    with pytest.raises(gpubin.GpubinError, match="absent"), gpubin.open(tmp_path / "absent") as binary:
        list(binary.objects())


def test_closing_stops_the_threads_and_an_unfinished_iteration_fails():
    before = set(threading.enumerate())
    with gpubin.open([cuda.fatbin(*[cuda.entry()] * 2000), cuda.cubin()], jobs=2) as binary:
        objects, kernels = binary.objects(), binary.kernels()
        next(objects), next(kernels)
    assert set(threading.enumerate()) <= before
    for unfinished in (objects, kernels):
        with pytest.raises(gpubin.UsageError, match="closed"):
            list(unfinished)


def test_an_interrupted_walk_does_not_pass_for_a_finished_one(monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with gpubin.open(BOTH) as binary:
        with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
            patched.setattr("gpubin.inventory.walk.walk.locate", interrupt)
            list(binary.objects())
        with pytest.raises(gpubin.UsageError, match="interrupted"):
            list(binary.objects())
