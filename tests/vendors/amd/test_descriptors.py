"""Kernels that no metadata note describes, and that are read from their descriptors.

The layout is that of https://llvm.org/docs/AMDGPUUsage.html#kernel-descriptor.
"""

import struct

import pytest

import gpubin
from tests.support.builders import amd, hosts
from tests.support.builders.hosts import Section
from tests.support.builders.raw import Strings

WAVEFRONT_SIZE32 = 1 << 458 - 448  # The code properties start at bit 448.


def described(shared=0, stack=0, arguments=0, properties=0):
    names = Strings()
    symbols = bytes(24) + hosts.symbol(names.add("k"), 1, size=4)
    symbols += hosts.symbol(names.add("k.kd"), 2, size=64, info=0x11)
    descriptor = struct.pack("<III", shared, stack, arguments).ljust(448 // 8, b"\0") + struct.pack("<H6x", properties)
    sections = [
        Section(".text", b"\0\0\xb0\xbf", flags=6),
        Section(".rodata", descriptor),
        Section(".strtab", bytes(names.data), hosts.STRTAB, flags=0),
        Section(".symtab", symbols, hosts.SYMTAB, link=3, info=1, flags=0),
    ]
    with gpubin.open(hosts.elf(sections, machine=224, osabi=64, abi=3, flags=amd.elf_flags("gfx1100"))) as binary:
        [found] = binary.objects()
        [kernel] = found.kernels()
    return kernel


@pytest.mark.parametrize(("properties", "lanes"), [(WAVEFRONT_SIZE32, 32), (0, 64), (0xFFFF ^ WAVEFRONT_SIZE32, 64)])
def test_one_bit_gives_the_wavefront_size(properties, lanes):
    assert described(properties=properties).wavefront_size == lanes


def test_sizes_are_read_and_registers_are_unknown():
    kernel = described(shared=1024, stack=48, arguments=24)
    assert (kernel.name, kernel.code_bytes, kernel.registers) == ("k", 4, None)
    assert (kernel.shared_bytes, kernel.stack_bytes, kernel.param_bytes) == (1024, 48, 24)
