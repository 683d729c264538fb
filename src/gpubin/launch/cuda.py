"""The `cuda` device. It is written against cuda.core's interface, and has not been run on a GPU."""

import contextlib
import ctypes
import importlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpubin.errors import MissingExtraError, UsageError
from gpubin.inventory.binary import opened
from gpubin.inventory.names import demangle
from gpubin.launch import cudaimage
from gpubin.launch.arguments import Array, checked, memories
from gpubin.launch.interface import GUARD, Launch, LaunchError, Origin, extent, source_name
from gpubin.model import Kernel
from gpubin.vendors.interface import Image
from gpubin.vendors.nvidia import drivers

# More than this has to be asked for, kernel by kernel.
_DEFAULT_SHARED_BYTES = 48 << 10


def modules() -> tuple[Any, Any]:
    """cuda.core, and the driver's own calls for what it lacks: structs by value, and copies from ordinary memory."""
    try:
        return importlib.import_module("cuda.core"), importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        raise MissingExtraError("cuda.core", "cuda", error) from error


class CudaKernel:
    def __init__(self, launch: Launch, given: Sequence[object], ordinal: int) -> None:
        source, self._grid = source_name(launch), extent(launch.grid, "grid")
        self._shared = shared_bytes(launch)
        with opened(launch.code) as inventory:
            cudaimage.launchable(inventory, source)
            self._core, self._driver = modules()
            with self._failing("cannot open the cuda device, which needs an NVIDIA GPU and its driver"):
                self._device = self._core.Device(ordinal)
                self._device.set_current()
                major, minor = self._device.compute_capability
                # cuda.core would ask NVML, which a container may lack.
                status, number = self._driver.cuDriverGetVersion()
            known = status == self._driver.CUresult.CUDA_SUCCESS
            version = f"{number // 1000}.{number % 1000 // 10}" if known else "of unknown version"
            choice, notes = cudaimage.choose(inventory, source, launch.kernel, f"{major}.{minor}")
            self._binding, self.arguments = checked(choice.kernel, given)
            self._params = choice.kernel.params or ()
            self._block = block_size(launch, choice.kernel)
            name = f"{source}: {demangle(choice.kernel.name)} ({choice.image.target})"
            self.origin = Origin(kernel=name, device=self._device.name, driver=f"CUDA {version}", warnings=tuple(notes))
            self._load(choice, cudaimage.image_bytes(inventory, choice.image))

    @contextlib.contextmanager
    def _failing(self, what: str) -> Iterator[None]:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", self._core.CUDAWarning)
                yield
        # A missing driver library is a RuntimeError, and a device that does not exist may be a ValueError.
        except (self._core.CUDAError, RuntimeError, ValueError) as error:
            raise LaunchError(f"{what}: {' '.join(str(error).split())}") from None

    def _call(self, function: str, *args: object) -> None:
        status = getattr(self._driver, function)(*args)[0]
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise self._core.CUDAError(f"{function} returned {status.name}")

    def _load(self, choice: cudaimage.Choice, image: bytes) -> None:
        is_ptx, contents = choice.image.kind == "ptx", choice.contents
        # The driver is given decoded bytes, so how they were stored makes no demand of it.
        need = drivers.need(Image(choice.image.kind, choice.image.target, contents.version, contents.toolkit))
        floor = f" ({need.cause} needs driver {need.at_least} or newer)" if need.at_least else ""
        with self._failing(f"{self.origin.kernel}: cannot load it{floor}"):
            self._code = (self._core.ObjectCode.from_ptx if is_ptx else self._core.ObjectCode.from_cubin)(image)
            self.kernel = self._code.get_kernel(choice.kernel.name)
        if self._shared and self._shared + (choice.kernel.shared_bytes or 0) > _DEFAULT_SHARED_BYTES:
            limit = self._driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            with self._failing(f"{self.origin.kernel}: cannot have {self._shared:,} bytes of dynamic shared memory"):
                self._call("cuKernelSetAttribute", limit, self._shared, int(self.kernel.handle), self._device.device_id)

    def launch(self, buffers: Mapping[int, Array]) -> None:
        with self._failing(f"{self.origin.kernel}: the launch failed"), contextlib.ExitStack() as held:
            self._device.set_current()
            stream = self._device.default_stream
            bases = {}
            for index, host in buffers.items():
                buffer = self._device.allocate(host.nbytes, stream=stream)
                held.callback(self._free, buffer, stream)
                bases[index] = int(buffer.handle)
            # Allocations are ordered by stream, and the copies below are not.
            self._device.sync()
            for index, host in buffers.items():
                self._call("cuMemcpyHtoD", bases[index], host.ctypes.data, host.nbytes)
            self._device.sync()
            arrays = memories(self.arguments)
            packed = ctypes.create_string_buffer(
                self._binding.pack(bases[index] + GUARD + each.offset for index, each in arrays.items())
            )
            pointers = (ctypes.c_void_p * len(self._params))(
                *(ctypes.addressof(packed) + p.offset for p in self._params)
            )
            table = ctypes.addressof(pointers) if self._params else 0
            handle, shape = int(self.kernel.handle), (*self._grid, *self._block)
            self._call("cuLaunchKernel", handle, *shape, self._shared, int(stream.handle), table, 0)
            self._device.sync()
            for index, host in buffers.items():
                self._call("cuMemcpyDtoH", host.ctypes.data, bases[index], host.nbytes)

    def _free(self, buffer: Any, stream: Any) -> None:
        # After a kernel has faulted every call fails, and the first error is the one to report.
        with contextlib.suppress(self._core.CUDAError):
            buffer.close(stream)


def shared_bytes(launch: Launch) -> int:
    if not isinstance(launch.shared_bytes, int) or not 0 <= launch.shared_bytes < 1 << 31:
        raise UsageError(f"shared_bytes must be a whole number below 2 GiB, not {launch.shared_bytes!r}")
    return launch.shared_bytes


def block_size(launch: Launch, kernel: Kernel) -> tuple[int, int, int]:
    name, required = demangle(kernel.name), kernel.required_threads
    if launch.block is None:
        if required is None:
            raise UsageError(f"{name}: give the block size, which this kernel does not declare")
        return required
    block = extent(launch.block, "block")
    if required not in (None, block):
        raise UsageError(f"{name} requires a block of {required}, not {block}")
    if kernel.max_threads and math.prod(block) > kernel.max_threads:
        raise UsageError(f"{name} allows {kernel.max_threads:,} threads in a block, not {math.prod(block):,}")
    return block
