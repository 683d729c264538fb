"""The WebGPU device that tests run on. When there is none, the test skips with a reason, or fails in CI."""

from gpubin.errors import GpubinError
from tests.support.tools import unavailable


def webgpu():
    try:
        from gpubin.array import open_device

        return open_device("webgpu")
    except GpubinError as error:
        unavailable(str(error))
