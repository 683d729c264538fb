"""Spills, frames, barriers and static shared memory equal what `ptxas -v` prints."""

import struct

import pytest

from tests.support import tools
from tests.support.builders.cuda import Function, cubin, record
from tests.support.cli import rows
from tests.support.cubins import assemble, read

FEW_REGISTERS = "-maxrregcount=24"


def kernel(name, live, bits=32, array=False, shared=0, barriers=0):
    """PTX that keeps `live` values at once. An array gives it local loads and stores that are no spills."""
    lines = [f".reg .b{bits} v<{live}>; .reg .b64 p, q; .reg .b32 i;", "ld.param.u64 p, [out]; ld.global.u32 i, [p];"]
    lines += [f"ld.volatile.global.b{bits} v{n}, [p+{8 * n}];" for n in range(live)]
    if array:
        lines += [".local .align 4 .b8 a[64]; mov.u64 q, a; mad.wide.u32 q, i, 4, q;"]
        lines += ["st.local.u32 [q], i; ld.local.u32 i, [a+8];"]
    if shared:
        lines += [f".shared .align 4 .b8 s[{shared}]; st.volatile.shared.u32 [s], i;"]
    lines += [f"bar.sync {n};" for n in range(barriers)]
    lines += [f"st.volatile.global.b{bits} [p+{8 * n}], v{n};" for n in reversed(range(live))]
    return f".visible .entry {name}(.param .u64 out) {{\n" + "\n".join(lines) + "\nst.global.u32 [p], i; ret; }\n"


def kernels(count):
    return "".join(kernel(f"k{n}", 4 + n, 64 if n % 2 else 32, n % 3 == 0, n % 4 * 512, n % 5) for n in range(count))


def assert_as_printed(path, printed):
    found = read(path.read_bytes())
    assert {name: {field: getattr(found[name], field) for field in printed[name]} for name in found} == printed
    assert all(each.spills * 4 == each.spill_store_bytes for each in found.values())


@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_equal_to_ptxas(target, tmp_path):
    printed = assemble(tmp_path / "k.cubin", target, kernels(40), FEW_REGISTERS)
    assert len(printed) == 40
    assert 10 < sum(each["spill_store_bytes"] > 0 for each in printed.values()) < 40
    assert_as_printed(tmp_path / "k.cubin", printed)


@pytest.mark.parametrize("flags", [["-O0"], ["-g"], ["-lineinfo"]], ids=str)
def test_debug_builds(flags, tmp_path):
    printed = assemble(tmp_path / "k.cubin", "sm_90", kernel("k", 40, array=True), FEW_REGISTERS, *flags)
    assert printed["k"]["spill_store_bytes"]
    assert_as_printed(tmp_path / "k.cubin", printed)


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_120"])
def test_relocatable_and_device_linked(target, tmp_path):
    part, linked = tmp_path / "part.cubin", tmp_path / "linked.cubin"
    source = kernel("hot", 40, array=True, shared=2048, barriers=2) + kernel("cold", 2)
    printed = assemble(part, target, source, FEW_REGISTERS, "-c")
    assert printed["hot"]["stack_bytes"] > printed["hot"]["spill_store_bytes"] > 0
    assert_as_printed(part, printed)
    tools.output(tools.nvcc().with_name("nvlink"), f"-arch={target}", part, "-o", linked)
    assert_as_printed(linked, printed)


def test_more_spills_than_the_list_holds():
    """ptxas takes half a minute over such a kernel, so this one is put together by hand."""
    store_8, load_4 = struct.pack("<QQ", 0x7387, 5 << 9), struct.pack("<QQ", 0x7983, 4 << 9)
    listed = record(0x55, "16320I", *(word for index in range(8160) for word in (1, 16 * index)))
    (found,) = read(cubin(80, [Function(code=store_8 * 9000 + load_4 * 10, records=listed)])).values()
    assert (found.spill_store_bytes, found.spill_load_bytes) == (72_000, 40)


def test_rows_of_a_kernel_squeezed_by_its_launch_bounds(tmp_path):
    found = {}
    for title, threads, flags in (("roomy", 128, ()), ("tight", 1024, ()), ("relocatable", 1024, ("-c",))):
        source = kernel("hot", 96).replace(") {", f") .maxntid {threads} {{", 1)
        printed = assemble(tmp_path / f"{title}.cubin", "sm_90", source, *flags)["hot"]
        (found[title],) = rows("kernels", tmp_path / f"{title}.cubin")
        assert {field: found[title][field] for field in printed} == printed
    assert found["tight"]["spills"] > found["roomy"]["spills"] == 0
    assert found["relocatable"]["stack_bytes"] > 0


def only(*records, sm=80):
    (found,) = read(cubin(sm, [Function(records=b"".join(records))])).values()
    return found.spills, found.spill_store_bytes, found.spill_load_bytes


@pytest.mark.parametrize(("toolkit", "sm", "expected"), [(125, 80, None), (126, 80, 0), (128, 60, None)])
def test_no_list_means_no_spills_only_where_ptxas_would_have_written_one(toolkit, sm, expected):
    assert only(record(0x37, "I", toolkit), sm=sm) == (expected,) * 3


@pytest.mark.parametrize("entry", [(1, 0), (1, 4096), (1, 3), (9, 0), (1,)], ids=str)
def test_a_list_that_makes_no_sense_is_unknown(entry):
    assert only(record(0x37, "I", 130), record(0x55, f"{len(entry)}I", *entry)) == (None,) * 3
