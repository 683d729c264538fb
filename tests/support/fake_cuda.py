"""Stands in for cuda.core and the driver. Calls are checked against the installed packages' own signatures.

Device memory is host memory, and a launch calls a Python function with the addresses of the parameters.
"""

import ast
import ctypes
import inspect
from pathlib import Path
from types import SimpleNamespace

import cuda.core
from cuda.bindings import driver


class Checked:
    """Has only the attributes of the real class, each of the same sort: a property, or a method with its signature."""

    def __init__(self, real, calls, **members):
        self.__dict__.update(_real=real, _calls=calls, _members=members)

    def __getattr__(self, name):
        real, fake = getattr(self._real, name), self._members[name]
        assert callable(real) == callable(fake), name
        if not callable(fake):
            return fake

        def call(*args, **kwargs):
            signature = inspect.signature(real)
            signature.bind(*[self] * ("self" in signature.parameters), *args, **kwargs)
            self._calls.append((name, *args))
            return fake(*args, **kwargs)

        return call


class FakeCuda:
    def __init__(self, capability, body=lambda params: None):
        self.calls, self.live, self.body, self.status = [], {}, body, driver.CUresult.CUDA_SUCCESS
        stream = self._checked(cuda.core.Stream, handle=driver.CUstream(1))
        self._device = self._checked(
            cuda.core.Device,
            name="Fake GPU",
            device_id=0,
            compute_capability=capability,
            default_stream=stream,
            set_current=lambda: None,
            sync=lambda: None,
            allocate=self._allocate,
        )
        kernel = self._checked(cuda.core.Kernel, handle=driver.CUkernel(0x77))
        code = self._checked(cuda.core.ObjectCode, get_kernel=lambda name: kernel)
        self.core = SimpleNamespace(
            CUDAError=cuda.core.CUDAError,
            CUDAWarning=cuda.core.CUDAWarning,
            Device=self._open,
            ObjectCode=self._checked(cuda.core.ObjectCode, from_cubin=lambda _: code, from_ptx=lambda _: code),
        )
        self.driver = SimpleNamespace(CUresult=driver.CUresult, CUfunction_attribute=driver.CUfunction_attribute)
        functions = self._checked(
            driver,
            cuMemcpyHtoD=lambda to, source, size: self._copy(to, to, source, size),
            cuMemcpyDtoH=lambda to, source, size: self._copy(source, to, source, size),
            cuKernelSetAttribute=lambda *_: (driver.CUresult.CUDA_SUCCESS,),
            cuDriverGetVersion=lambda: (driver.CUresult.CUDA_SUCCESS, 12080),
            cuLaunchKernel=self._launch,
        )
        for name in functions._members:
            setattr(self.driver, name, getattr(functions, name))

    def _checked(self, real, /, **members):
        return Checked(real, self.calls, **members)

    def called(self, name):
        return [call[1:] for call in self.calls if call[0] == name]

    def _open(self, *args):
        # A compiled class has no signature for its constructor, but its stub does.
        stub = Path(inspect.getfile(inspect.getmodule(cuda.core.Device))).with_name("_device.pyi")
        [device] = [each for each in ast.parse(stub.read_text()).body if getattr(each, "name", "") == "Device"]
        [new] = [each for each in device.body if getattr(each, "name", "") == "__new__"]
        assert len(args) == len(new.args.args) - 1
        self.calls.append(("Device", *args))
        return self._device

    def _allocate(self, size, *, stream):
        memory = ctypes.create_string_buffer(size)
        address = ctypes.addressof(memory)
        self.live[address] = memory
        return self._checked(cuda.core.Buffer, handle=address, close=lambda stream: self.live.pop(address))

    def _copy(self, on_device, to, source, size):
        assert len(self.live[on_device]) >= size
        ctypes.memmove(to, source, size)
        return (driver.CUresult.CUDA_SUCCESS,)

    def _launch(self, *args):
        self.body(ctypes.cast(args[-2], ctypes.POINTER(ctypes.c_void_p)))
        return (self.status,)
