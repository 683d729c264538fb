"""Regenerate vendors/amd/opcodes.toml by giving every opcode of every encoding to LLVM's disassembler.

Usage: python scripts/generate_amd_opcodes.py libLLVM-22.so > src/gpubin/vendors/amd/opcodes.toml
"""

import ctypes
import itertools
import re
import struct
import sys
from collections import defaultdict

from gpubin.vendors.amd.mix import by_leading_bits, encodings

# The first processor of a line is swept. The others have the same instructions, or some of them.
FAMILIES = (
    (9, "gfx906 gfx900 gfx902 gfx904 gfx909 gfx90c gfx9-generic"),
    (9, "gfx908"),
    (9, "gfx90a"),
    (9, "gfx942 gfx940 gfx941 gfx9-4-generic"),
    (9, "gfx950"),
    (10, "gfx1011 gfx1010 gfx1012 gfx10-1-generic"),
    (10, "gfx1013"),
    (10, "gfx1030 gfx1031 gfx1032 gfx1033 gfx1034 gfx1035 gfx1036 gfx10-3-generic"),
    (11, "gfx1100 gfx1101 gfx1102 gfx1103 gfx11-generic"),
    (11, "gfx1150 gfx1151 gfx1152 gfx1153"),
    (12, "gfx1200 gfx1201 gfx12-generic"),
)
# The first match decides.
CLASSES = {
    "tensor": r"v_(mfma_(?!ld_scale)|smfmac|wmma|swmmac)",
    "atomic": r"\w+_atomic_|ds_(pk_add|cond_sub|condxchg|add|r?sub|inc|dec|min|max|and|x?or|mskor|cmpst|\w+xchg|wrap)",
    "local": r"(s_)?scratch_",
    "fp64": r"v_\w*f64",
    "buffer": r"buffer_(load|store)",
    "other": "",
}
# An opcode decodes only with operands that suit it: unused fields are blank, and some fields must not be.
V0, OFF = 256, (0x7F, 0x7D, 0x7C)
SOURCES = (0, V0, V0 | V0 << 9, V0 | V0 << 9 | V0 << 18, V0 << 9)
OPERANDS = {
    "vop1": [(0, 0), (V0, 0)],
    "vop3": [(bits, each | high) for bits in (0, 0x7E, 0x4000) for high in (0, 3 << 27) for each in SOURCES],
    "vop3p": [(bits, each | high) for bits in (0x4000, 0) for high in (3 << 27, 0) for each in SOURCES],
    "vinterp": [(0, SOURCES[3])],
    "vopd": [(0, 0)],
    "ds": [(0, 0), (1 << 16, 0), (1 << 17, 0)],
    "flat": [(glc, off << 16) for glc in (0, 1 << 16, 1 << 14) for off in (0, *OFF)],
    "mubuf": [(0, 0), (1 << 14, 0), (1 << 16, 0)],
    "mimg": [(mask << 8 | bits, 0) for mask in (1, 3, 15) for bits in (0, 0x9000)],
    "vimage": [(mask << 22 | bits, 0) for mask in (1, 3, 15) for bits in (0, 0x10)],
    "vsample": [(1 << 22, 0), (15 << 22, 0)],
    **dict.fromkeys(
        ("vbuffer", "vflat", "vscratch", "vglobal"),
        tuple((off, bits) for off in (0x7C, 0) for bits in (0, 1 << 20, 1 << 23)),
    ),
}


def disassembler(llvm, processor, features):
    """A function from two dwords to the mnemonic and the number of dwords, or to None."""
    target = (b"amdgcn-amd-amdhsa", processor.encode(), features)
    context = ctypes.c_void_p(llvm.LLVMCreateDisasmCPUFeatures(*target, None, 0, None, None))
    text, wide = ctypes.create_string_buffer(512), ctypes.c_uint64

    def decode(first, second):
        code = struct.pack("<II16x", first, second)
        size = llvm.LLVMDisasmInstruction(context, code, wide(len(code)), wide(0), text, wide(len(text)))
        return (text.value.split()[0].decode(), size // 4) if size else None

    return decode


def sweep(decode, generation, encoding):
    """The opcodes of each class, and under `literal` those that always have one."""
    found, owners, mask = defaultdict(list), by_leading_bits(generation), encoding.mask
    for opcode in range(mask + 1):
        word = int(encoding.prefix.ljust(32, "0"), 2) | opcode << encoding.shift
        if opcode & ~mask or owners[word >> 23] != encoding:
            continue
        operands = OPERANDS.get(encoding.name, [(0, 0)])
        tries = (decode(word | bits, second) for bits, second in operands if not bits & mask << encoding.shift)
        if decoded := next(filter(None, tries), None):
            found[next(name for name, pattern in CLASSES.items() if re.match(pattern, decoded[0]))].append(opcode)
            if decoded[1] > encoding.dwords:
                found["literal"].append(opcode)
    return found


def ranges(numbers):
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return " ".join(f"{run[0]:x}-{run[-1]:x}" if run[1:] else f"{run[0]:x}" for run in runs)


def main(library):
    llvm = ctypes.CDLL(library)
    llvm.LLVMCreateDisasmCPUFeatures.restype = ctypes.c_void_p
    for part in ("TargetInfo", "TargetMC", "Disassembler"):
        getattr(llvm, f"LLVMInitializeAMDGPU{part}")()
    print(
        f"# Written by scripts/generate_amd_opcodes.py from {library}. Opcodes are hexadecimal, by encoding and class."
    )
    for generation, names in FAMILIES:
        # Without this feature LLVM does not decode the instructions on half registers, such as v_mov_b16.
        decode = disassembler(llvm, names.split()[0], b"+real-true16" if generation >= 11 else b"")
        print(f'\n[[family]]\nprocessors = "{names}"\ngeneration = {generation}')
        for encoding in encodings(generation):
            for name, opcodes in sorted(sweep(decode, generation, encoding).items()):
                print(f'{encoding.name}.{name} = "{ranges(opcodes)}"')


if __name__ == "__main__":
    main(*sys.argv[1:])
