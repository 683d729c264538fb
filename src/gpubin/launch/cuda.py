"""The `cuda` device: finding a kernel in the image that the runtime would pick, and launching it.

Finding it needs no device. The launch is written against the interface of cuda.core, and has not been run on a GPU.
"""

import contextlib
import ctypes
import importlib
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gpubin.errors import InputError, MissingExtraError, RefusedError, UsageError, one_line
from gpubin.inventory.binary import opened
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.names import demangle, name_matcher, template_name
from gpubin.inventory.objects import CodeObject
from gpubin.inventory.payloads import file_bytes
from gpubin.io.units import listed
from gpubin.launch.arguments import Array, bind, memories
from gpubin.launch.interface import GUARD, Launch, LaunchError, Origin, extent, source_name
from gpubin.loading.records import ImageRecord
from gpubin.loading.select import fit, fits
from gpubin.model import Contents, Detail, Fit, Gpu, Kernel, Version
from gpubin.vendors.interface import Image
from gpubin.vendors.nvidia import compat
from gpubin.vendors.nvidia.ptxtext import as_utf8
from gpubin.vendors.nvidia.query import LIBCUDA, release_of
from gpubin.vendors.nvidia.vendor import NVIDIA

_AMD = "is AMD code, and launching AMD code is not offered"
# Stands in where there is no device, and nothing depends on which images would run.
_ANY_GPU = "8.0"


class Choice(NamedTuple):
    image: CodeObject
    kernel: Kernel
    fit: Fit
    contents: Contents


def launchable(inventory: Inventory, source: str) -> list[CodeObject]:
    """The cubins and PTX. It is an error if there are none."""
    objects = list(inventory.objects())
    if images := [each for each in objects if each.kind in ("cubin", "ptx")]:
        return images
    if any(each.vendor == "amd" for each in objects):
        raise RefusedError(f"{source} {_AMD}")
    inventory.raise_first_problem()
    raise InputError(f"{source}: found no WGSL or SPIR-V compute shader, cubin or PTX")


def _record(image: CodeObject, toolkit: Version | None = None) -> ImageRecord:
    return ImageRecord(kind=image.kind, target=image.target, toolkit=toolkit, vendor=image.vendor)


def _holding(inventory: Inventory, images: Iterable[CodeObject], name: str | None, capability: str) -> list[Choice]:
    matches = name_matcher(["*" if name is None else name])
    return [
        Choice(image, kernel, fit(NVIDIA, _record(image, contents.toolkit), capability), contents)
        for image, contents in inventory.contents(images, Detail(params=True))
        for kernel in contents.kernels
        if kernel.name == name or matches(kernel.name)
    ]


def _one_kernel(usable: list[Choice], source: str, name: str | None) -> list[Choice]:
    usable = [each for each in usable if each.kernel.name == name] or usable
    names = sorted({each.kernel.name for each in usable})
    if len(names) > 1:
        what = "kernels" if name is None else f"kernels match {name}"
        raise UsageError(f"{source}: {len(names):,} {what}; name one of {listed([demangle(each) for each in names])}")
    return usable


def every_image(inventory: Inventory, source: str, name: str | None) -> list[Choice]:
    """The kernel, in each image that some GPU could launch it from. Their `fit` is of no use."""
    found = _holding(inventory, launchable(inventory, source), name, _ANY_GPU)
    if usable := [each for each in found if not each.contents.relocatable]:
        return _one_kernel(usable, source, name)
    inventory.raise_first_problem()
    raise _why_not(found, source, name, _ANY_GPU)


def choose(inventory: Inventory, source: str, name: str | None, capability: str) -> tuple[Choice, list[str]]:
    """The kernel to launch on a GPU of this compute capability, and any warnings."""
    # Images for other GPUs, which are most of a library, are decoded only to explain a failure.
    likely = [one for one in launchable(inventory, source) if fit(NVIDIA, _record(one), capability).runs is not False]
    found = _holding(inventory, likely, name, capability)
    usable = [each for each in found if each.fit.runs is not False and not each.contents.relocatable]
    if not usable:
        tried = set(likely)
        rest = [each for each in inventory.objects() if each not in tried and each.kind in ("cubin", "ptx", "amdgpu")]
        found += _holding(inventory, rest, name, capability)
        inventory.raise_first_problem()
        raise _why_not(found, source, name, capability)
    usable = _one_kernel(usable, source, name)
    images = tuple(_record(choice.image, choice.contents.toolkit) for choice in usable)
    best, *others = (usable[candidate.place] for candidate in fits(images, Gpu(capability, NVIDIA.name, capability)))
    warnings = [] if best.fit.runs else [best.fit.why]
    if any(each.image.target == best.image.target for each in others):
        warnings.append(f"several {best.image.target} images define this kernel; using {best.image.location}")
    warnings += [f"a better image may have been missed: {problem}" for problem in inventory.problems()[:1]]
    return best, warnings


def _why_not(found: list[Choice], source: str, name: str | None, capability: str) -> Exception:
    if not found:
        return UsageError(f"{source}: no kernel" + (f" matches {name}; `gpubin kernels` lists them" if name else "s"))
    nvidia = [each for each in found if each.image.vendor == "nvidia"]
    kernel = template_name((nvidia or found)[0].kernel.name)
    if not nvidia:
        return RefusedError(f"{source}: {kernel} {_AMD}")
    linked_fits = any(each.fit.runs is not False and not each.contents.relocatable for each in nvidia)
    if not linked_fits and any(each.contents.relocatable for each in nvidia):
        return RefusedError(f"{source}: {kernel} is relocatable code, which needs a device link before it can run")
    reasons = "; ".join(dict.fromkeys(each.fit.why for each in nvidia))
    advice = compat.advice([each.image.target or "" for each in nvidia], capability)
    return RefusedError(f"{source}: no image of {kernel} runs on this GPU ({capability}): {reasons}; {advice}")


def image_bytes(inventory: Inventory, image: CodeObject) -> bytes:
    data = inventory.with_payload(image, lambda payload: bytes(file_bytes(payload)))
    return as_utf8(data) + b"\0" if image.kind == "ptx" else data


# More than this has to be asked for, kernel by kernel.
_DEFAULT_SHARED_BYTES = 48 << 10
_BINDINGS_FOR_CUDA_12 = "cuda-bindings>=12.9.8,<13"


def modules() -> tuple[Any, Any]:
    """cuda.core, and the driver's own calls for what it lacks: structs by value, and copies from ordinary memory."""
    try:
        return importlib.import_module("cuda.core"), importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        raise MissingExtraError("cuda.core", "cuda", error) from error


def _working_release() -> Version | None:
    """The CUDA release of a driver that starts. It is asked directly, since the bindings may refuse to."""
    try:
        libcuda, number = ctypes.CDLL(LIBCUDA), ctypes.c_int()
    except OSError:
        return None
    if libcuda.cuInit(0) or libcuda.cuDriverGetVersion(ctypes.byref(number)):
        return None
    return release_of(number.value)


def _too_old(error: Exception, bindings: int) -> str | None:
    """Why a sound driver is refused, if it is for its age. cuda.core reports that as a failure of cuInit."""
    release = _working_release()
    if release is None or release[0] >= bindings:
        return None
    driver = f"this driver is for CUDA {release[0]}.{release[1]}"
    if release[0] < 12:
        return f"{driver}, and launching needs CUDA 12.0 or newer: update the driver to 525 or newer"
    # The bindings for CUDA 13 do work with the later drivers of CUDA 12, whose errors have other causes.
    if "CUDA_ERROR_NOT_INITIALIZED" not in str(error):
        return None
    return f"{driver}, which is too old for cuda-bindings {bindings}: pip install '{_BINDINGS_FOR_CUDA_12}'"


class CudaKernel:
    def __init__(self, launch: Launch, given: Sequence[object], ordinal: int) -> None:
        source, self._grid = source_name(launch), extent(launch.grid, "grid")
        self._shared = shared_bytes(launch)
        with opened(launch.code) as inventory:
            launchable(inventory, source)
            self._core, self._driver = modules()
            with self._failing("cannot open the cuda device, which needs an NVIDIA GPU and its driver"):
                self._open(ordinal)
                major, minor = self._device.compute_capability
                # cuda.core would ask NVML, which a container may lack.
                status, number = self._driver.cuDriverGetVersion()
            known = status == self._driver.CUresult.CUDA_SUCCESS
            version = "{}.{}".format(*release_of(number)) if known else "of unknown version"
            choice, notes = choose(inventory, source, launch.kernel, f"{major}.{minor}")
            self._binding = bind(choice.kernel, given)
            self.arguments = self._binding.arguments
            self._block = block_size(launch, choice.kernel)
            name = f"{source}: {demangle(choice.kernel.name)} ({choice.image.target})"
            self.origin = Origin(kernel=name, device=self._device.name, driver=f"CUDA {version}", warnings=tuple(notes))
            self._load(choice, image_bytes(inventory, choice.image))

    def _open(self, ordinal: int) -> None:
        try:
            self._device = self._core.Device(ordinal)
            self._device.set_current()
        except (self._core.CUDAError, RuntimeError) as error:
            if reason := _too_old(error, self._driver.CUDA_VERSION // 1000):
                raise LaunchError(f"cannot open the cuda device: {reason}") from None
            raise

    @contextlib.contextmanager
    def _failing(self, what: str) -> Iterator[None]:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", self._core.CUDAWarning)
                # Where that matters, `_too_old` says so in one line.
                warnings.filterwarnings("ignore", "cuda-bindings was built for CUDA major version")
                yield
        # A missing driver library is a RuntimeError, and a device that does not exist may be a ValueError.
        except (self._core.CUDAError, RuntimeError, ValueError) as error:
            raise LaunchError(f"{what}: {one_line(error)}") from None

    def _call(self, function: str, *args: object) -> None:
        status = getattr(self._driver, function)(*args)[0]
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise self._core.CUDAError(f"{function} returned {status.name}")

    def _load(self, choice: Choice, image: bytes) -> None:
        is_ptx, contents = choice.image.kind == "ptx", choice.contents
        # The driver is given decoded bytes, so how they were stored makes no demand of it.
        need = compat.need(Image(choice.image.kind, choice.image.target, contents.version, contents.toolkit))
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
            addresses = [bases[index] + GUARD + memory.offset for index, memory in memories(self.arguments).items()]
            packed, params = ctypes.create_string_buffer(self._binding.pack(addresses)), self._binding.params
            pointers = (ctypes.c_void_p * len(params))(*(ctypes.addressof(packed) + param.offset for param in params))
            table = ctypes.addressof(pointers) if params else 0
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
