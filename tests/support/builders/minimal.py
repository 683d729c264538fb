"""The builders' version of each file in `tests/samples/minimal`."""

from . import amd, cuda, hosts


def _fatbin(codec):
    return cuda.fatbin(cuda.entry(sm=80, codec=codec, kind=cuda.PTX), cuda.entry(sm=90, codec=codec))


def files():
    code = amd.code_object(version=2)
    bundle = amd.bundle((amd.entry_id("gfx900"), code))
    hidden = amd.kernel(args=[(0, 8, "global_buffer"), (8, 4, "hidden_block_count_x")])
    return {
        "bare.cubin": cuda.cubin(),
        "registers-in-section.cubin": cuda.cubin(80, [cuda.Function(registers=None, section_registers=12)]),
        "new-header.cubin": cuda.cubin(100),
        "repeated-records.cubin": cuda.cubin(aliases=500),
        "plain.fatbin": _fatbin("none"),
        "zstd.fatbin": _fatbin("zstd"),
        "cuda.dll": hosts.pe({".nv_fatbin": _fatbin("none")}),
        "bare.hsaco": code,
        "hidden-argument.hsaco": amd.code_object(kernels=[hidden], version=2),
        "plain.hipfb": bundle,
        **{f"ccob{n}-{codec}.hipfb": amd.ccob(bundle, n, codec) for n in (1, 2, 3) for codec in ("zlib", "zstd")},
        "both-vendors.so": hosts.elf({".nv_fatbin": _fatbin("zstd"), ".hip_fatbin": amd.ccob(bundle)}),
    }
