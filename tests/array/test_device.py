"""Device arrays on a real WebGPU device. wgpu's own `read_buffer` says what a buffer holds."""

import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpubin.array import DeviceArray, HostArray, Layout, open_device, webgpu
from tests.support import ROOT, devices
from tests.support.arrays import addresses, random_index, random_layout, refused

ALL = "STORAGE|COPY_SRC|COPY_DST"


@pytest.fixture
def device():
    return devices.webgpu()


def noise(rng, layout):
    return HostArray.from_buffer(layout, rng.randbytes(layout.nbytes))


def u8(*values):
    return HostArray.from_flat(Layout("u8", len(values)), values)


def contents(device, buffer):
    return bytes(device.wgpu.queue.read_buffer(buffer))


def test_round_trips_are_byte_exact(device):
    rng = random.Random(3)
    for _ in range(1000):
        layout = random_layout(rng)
        data = rng.randbytes(layout.nbytes)
        with HostArray.from_buffer(layout, data).to(device, copy_dst=rng.random() < 0.8) as array:
            back = array.to_host()
            assert (array.layout, back.layout, back.backing().tobytes()) == (layout, layout, data)
            assert contents(device, array.buffer)[: len(data)] == data


@pytest.mark.parametrize("chunk", [webgpu.CHUNK, 64])
def test_views_read_and_write_only_their_elements(device, monkeypatch, chunk):
    monkeypatch.setattr(webgpu, "CHUNK", chunk)
    rng = random.Random(chunk)
    for _ in range(150):
        layout = Layout(rng.choice(["u8", "i16", "f32", "f64"]), (3, 3, 5))
        model, base = bytearray(rng.randbytes(400)), rng.choice([0, 4, 32])
        buffer = device.wgpu.create_buffer_with_data(data=model, usage=ALL)
        expected = np.ndarray(layout.shape, layout.dtype.numpy, model, base)
        index = (*[part for part in random_index(rng, 2) if part is not ...], ...)
        view, expected = DeviceArray.wrap(layout, device, buffer, base)[index], expected[index]
        if rng.random() < 0.5:
            view, expected = view.T, expected.T
        assert np.asarray(view.to_host()).tobytes() == expected.tobytes()
        source = noise(rng, rng.choice([view.layout, Layout(view.dtype, view.shape)]))
        view.write(source)
        expected[...] = source
        assert contents(device, buffer) == model


def test_whole_writes_send_the_gaps_and_spare_the_neighbours(device):
    rng = random.Random(4)
    for _ in range(150):
        host = noise(rng, random_layout(rng))
        model = bytearray(rng.randbytes(-(-host.layout.nbytes // 4) * 4 + 8))
        buffer = device.wgpu.create_buffer_with_data(data=model, usage=ALL)
        DeviceArray.wrap(host.layout, device, buffer, 4).write(host)
        model[4 : 4 + host.layout.nbytes] = host.backing().tobytes()
        assert contents(device, buffer) == model


def test_transposes_and_broadcasts(device):
    source = np.arange(6, dtype=np.int16).reshape(2, 1, 3)
    array = HostArray.from_numpy(source).to(device)
    assert np.array_equal(array.transpose(2, 0, 1).to_host(), source.transpose(2, 0, 1))
    assert np.array_equal(array.transpose((1, -1, 0)).to_host(), source.transpose(1, -1, 0))
    wide = array.broadcast_to((2, 2, 4, 3))
    assert wide.buffer is array.buffer
    assert np.array_equal(wide.to_host(), np.broadcast_to(source, wide.shape))
    refused(ValueError, "same address", wide.write, HostArray.from_flat(Layout("i16", wide.shape), range(48)))
    assert np.array_equal(array.to_host(), source)
    endless = array[0, 0, 0].broadcast_to(2**50)
    endless.write(HostArray.from_numpy(np.broadcast_to(np.int16(7), 2**50)))
    assert array.to_host()[0, 0, 0] == 7
    for index in ([0], True, 1.0, 2, np.array([0])):
        refused(IndexError, None, array.__getitem__, index)


def test_out(device):
    array = HostArray.from_buffer(Layout("u8", 3, 2), b"abcde").to(device)
    out = HostArray.zeros(array.layout)
    assert array.to_host(out) is out and out.backing().tobytes() == b"abcde"
    assert array.to_host(u8(0, 0, 0)).backing().tobytes() == b"ace"
    whole = np.frombuffer(bytearray(b"....."), np.uint8)
    array.to_host(HostArray.from_numpy(whole[::2]))
    assert whole.tobytes() == b"a.c.e"
    refused(ValueError, r"out is u8 \(2,\), but the array is u8 \(3,\)", array.to_host, u8(0, 0))
    refused(TypeError, "to_host", np.asarray, array)


def test_a_shader_sees_the_binding(device):
    gpu = device.wgpu
    base = gpu.limits["min-storage-buffer-offset-alignment"]
    buffer = gpu.create_buffer(size=base + 64, usage=ALL)
    array = DeviceArray.wrap(Layout("u32", 3, 8, 4), device, buffer, base)
    assert array.binding() == {"buffer": buffer, "offset": base, "size": 24}
    code = """
        @group(0) @binding(0) var<storage, read_write> data: array<u32>;
        @compute @workgroup_size(6) fn main(@builtin(local_invocation_index) i: u32) {
            data[i] = 100 * arrayLength(&data) + i;
        }"""
    pipeline = gpu.create_compute_pipeline(layout="auto", compute={"module": gpu.create_shader_module(code=code)})
    entries = [{"binding": 0, "resource": array.binding()}]
    encoder = gpu.create_command_encoder()
    compute = encoder.begin_compute_pass()
    compute.set_pipeline(pipeline)
    compute.set_bind_group(0, gpu.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries))
    compute.dispatch_workgroups(1)
    compute.end()
    gpu.queue.submit([encoder.finish()])
    assert list(array.to_host()) == [600 + address // 4 for address in addresses((3,), (8,), 4)]


def test_bindings_and_wrapping_are_checked(device, monkeypatch):
    layout, buffer = Layout("u8", 5), device.wgpu.create_buffer(size=14, usage=ALL)
    assert DeviceArray.wrap(layout, device, buffer).binding()["size"] == 8
    refused(ValueError, "to be bound, base offset 4", DeviceArray.wrap(layout, device, buffer, 4).binding)
    for base, text in ((2, "multiple of 4"), (-4, "negative"), (8, "does not fit"), (2**64, "does not fit")):
        refused(ValueError, text, DeviceArray.wrap, layout, device, buffer, base)
    refused(ValueError, "STORAGE", DeviceArray.wrap, layout, device, device.wgpu.create_buffer(size=8, usage="UNIFORM"))
    refused(ValueError, "empty", DeviceArray.zeros(Layout("u8", 0), device).binding)
    refused(MemoryError, "a buffer on", DeviceArray.zeros, Layout("u8", 2**70), device)
    monkeypatch.setitem(device.wgpu.limits, "max-storage-buffer-binding-size", 4)
    refused(ValueError, "a binding on", DeviceArray.wrap(layout, device, buffer).binding)


def test_buffer_options(device):
    array = u8(1, 2, 3).to(device, label="weights", usage="UNIFORM", copy_src=False)
    assert (array.buffer.label, array.buffer.usage, array.residency) == ("weights", 0x80 | 0x40 | 0x8, "device")
    array.write(u8(4, 5, 6))
    refused(ValueError, "copy_src", array.to_host)
    refused(ValueError, "copy_src", array[1:].write, u8(1, 2))
    refused(ValueError, "copy_src", array[::2].write, u8(1, 2))
    refused(ValueError, "copy_dst", u8(1).to(device, copy_dst=False).write, u8(2))
    refused(ValueError, "cannot be added", u8(1).to, device, usage="MAP_READ")
    refused(ValueError, "copy_src is False", u8(1).to, device, usage="COPY_SRC", copy_src=False)


def test_ownership(device):
    with u8(1, 2, 3, 4).to(device) as owner:
        with DeviceArray.wrap(owner.layout, device, owner.buffer) as borrower, owner[1:] as view:
            assert (owner.owns_buffer, borrower.owns_buffer, view.owns_buffer) == (True, False, False)
            inner = borrower[:][:]
        for ended in (borrower, view, inner):
            refused(ValueError, "destroyed", ended.to_host)
        assert list(owner.to_host()) == [1, 2, 3, 4]
        view, borrower = owner[:], DeviceArray.wrap(owner.layout, device, owner.buffer)
    owner.destroy()
    for ended in (owner, view, borrower):
        for use in (ended.binding, ended.transpose, ended.__enter__):
            refused(RuntimeError, "destroyed", use)
        refused(RuntimeError, "destroyed", ended.write, u8(1, 2, 3, 4))


def test_threads_share_the_staging_buffers(device):
    def trip(value):
        return set(HostArray.from_numpy(np.full(1000 + value, value)).to(device).to_host().flat().tolist())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(trip, range(60))) == [{value} for value in range(60)]


def test_open_device(device):
    assert open_device("webgpu") is device and device.name and device.driver
    assert set(webgpu.FEATURES) & device.wgpu.adapter.features <= device.wgpu.features
    assert list(u8(5).to(open_device(device.wgpu)).to_host()) == [5]
    refused(ValueError, "gpubin.launch", open_device, "cuda")
    refused(ValueError, "no device 'metal'", open_device, "metal")


def in_a_process(script, **env):
    options = {"capture_output": True, "text": True, "timeout": 100, "cwd": ROOT}
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | env, **options)
    assert done.returncode == 0, done.stderr[:3000]
    return done.stdout


def test_without_an_adapter_the_error_says_what_to_install(device):
    script = """
import gpubin.array
try:
    gpubin.array.open_device("webgpu")
except gpubin.GpubinError as error:
    print(error)
"""
    assert "mesa-vulkan-drivers" in in_a_process(script, WGPU_BACKEND_TYPE="Vulkan", VK_ICD_FILENAMES=os.devnull)


def test_nothing_aborts_the_process(device):
    script = r"""
import copy
import numpy as np
from gpubin import GpubinError
from gpubin.array import *

def refused(text, function, *arguments):
    try:
        function(*arguments)
    except GpubinError as error:
        assert text in str(error), error
    else:
        raise AssertionError(text)

device, layout = open_device(), Layout("u8", 8)
gpu, host = device.wgpu, HostArray.zeros(layout)
usage = "STORAGE|COPY_SRC|COPY_DST"

owner = host.to(device)
buffer = owner.buffer
borrower = DeviceArray.wrap(layout, device, buffer)
buffer.destroy()
for array in (owner, borrower):
    refused("destroyed", array.to_host)
    refused("destroyed", array.write, host)
refused("destroyed", DeviceArray.wrap, layout, device, buffer)
owner.destroy()

mapped = gpu.create_buffer(size=8, usage=usage, mapped_at_creation=True)
refused("mapped", DeviceArray.wrap, layout, device, mapped)
nothing = DeviceArray.wrap(Layout("u8", 0), device, gpu.create_buffer(size=0, usage=usage))
nothing.write(nothing.to_host())
refused("empty", nothing.binding)

array = host.to(device)
calls = [
    open_device, array.to_host, array.write, array.__getitem__, array.transpose, array.broadcast_to, host.to,
    host.__getitem__, HostArray.zeros, HostArray.from_numpy,
    lambda x: array[x:].to_host(),
    lambda x: array[::x].to_host(),
    lambda x: host.__setitem__(0, x),
    lambda x: HostArray.from_flat(layout, x),
    lambda x: HostArray.from_buffer(layout, x),
    lambda x: DeviceArray.zeros(x, device),
    lambda x: DeviceArray.zeros(Layout("u8", x, 0), device).to_host(),
    lambda x: DeviceArray.wrap(layout, device, x),
    lambda x: DeviceArray.wrap(layout, device, array.buffer, x).to_host(),
    *[lambda x, name=name: host.to(device, **{name: x}) for name in ("label", "usage", "copy_src", "copy_dst")],
]
values = [None, True, 0, 1, -1, 3, 1024, 2**32, 2**64, -2**64, 1.5, "", "a\0b", "\ud800", b"x", (), [0], {}, object()]
for call in calls:
    for value in [*values, np.zeros(8), np.zeros(()), host, array, array[:0], layout, device, array.buffer]:
        try:
            call(value)
        except GpubinError:
            pass
refused("copied", copy.deepcopy, array)

other = open_device(gpu.adapter.request_device_sync())
refused("another device", DeviceArray.wrap, layout, other, array.buffer)
gpu.destroy()
refused("device has been destroyed", array.to_host)
refused("device has been destroyed", host.to, device)
array.destroy()
assert host.to(open_device()).to_host().shape == (8,)
print("alive")
"""
    assert in_a_process(script) == "alive\n"
