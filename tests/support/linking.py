"""Libraries and executables with GPU code for both vendors, from each real linker."""

import random

from elftools.elf.elffile import ELFFile

from tests.support import tools, wrappers
from tests.support.builders import amd, cuda
from tests.support.cli import save

# Unwinding reads .eh_frame, which follows the GPU code in its segment.
THROW = """
static __thread int local = 40;
static int zeroed[5000];
__attribute__((noinline)) static void fail() { throw local + zeroed[4999]; }
extern "C" int check() { try { fail(); } catch (int value) { return value + 2; } return 0; }
"""
HIP_RUNTIME = "".join(
    f'extern "C" long {name}() {{ return 1; }}\n'
    for name in (
        *("__hipRegisterFatBinary", "__hipUnregisterFatBinary", "__hipRegisterFunction"),
        *("__hipPopCallConfiguration", "hipLaunchKernel"),
    )
)
UNIT = """
.section {section},"a"
.balign {alignment}
{visibility}
.type {name},%object
{name}: .incbin "{name}.bin"
.size {name}, .-{name}
.section {wrappers},"aw"
.balign 8
.long {magic}, 1
.quad {name}, 0
"""


def assemble(folder, number, *compiler, exported=False):
    """A translation unit for both vendors. Its images are noise around real headers, large enough to free pages."""

    def noise(seed):
        return random.Random(f"{number} {seed}").randbytes(30_000 + 1000 * number)

    def hsaco(target):
        return amd.entry_id(target), amd.code_object(target) + noise(target)

    images = (cuda.entry(cuda.cubin(sm, [cuda.Function(code=noise(sm))]), sm) for sm in (75, 80, 90))
    text = '.section .note.GNU-stack,"",%progbits\n'
    for name, data, section, alignment, table, magic in (
        (f"fatbin{number}", cuda.fatbin(*images), ".nv_fatbin", 8, ".nvFatBinSegment", 0x466243B1),
        (
            f"bundle{number}",
            amd.bundle(*map(hsaco, ("gfx900", "gfx942", "gfx90a")), align=4096),
            *(".hip_fatbin", 4096, ".hipFatBinSegment", 0x48495046),
        ),
    ):
        save(folder, data, f"{name}.bin")
        visibility = f".globl {name}" + ("" if exported else f"\n.hidden {name}")
        text += UNIT.format(
            section=section, alignment=alignment, visibility=visibility, name=name, wrappers=table, magic=magic
        )
    (folder / f"{number}.s").write_text(text)
    tools.output(*compiler, "-c", f"{number}.s", cwd=folder)
    return folder / f"{number}.o"


def make_parts(folder):
    for name, source in (("throw", THROW), ("server", wrappers.SERVER), ("hip", HIP_RUNTIME)):
        (folder / f"{name}.cpp").write_text(source)
        tools.output(tools.need("g++"), "-c", "-O1", "-fPIC", f"{name}.cpp", cwd=folder)
    linkers = {name: tools.need(f"ld.{name}") for name in ("bfd", "gold", "mold")} | {"lld": tools.llvm_tool("ld.lld")}
    for name, program in linkers.items():
        (folder / name).mkdir()
        (folder / name / "ld").write_text(f'#!/bin/sh\nexec "{program}" "$@"\n')
        (folder / name / "ld").chmod(0o755)
    for number in range(3):
        assemble(folder, number, tools.need("g++"), exported=number == 2)
    return folder


def link(parts, out, linker, kind, *flags):
    main = [] if kind == "-shared" else ["server.o", "-ldl"]
    inputs = ["0.o", "1.o", "2.o", "throw.o", *main]
    tools.output(tools.need("g++"), f"-B{linker}", kind, "-Wl,--build-id", *inputs, *flags, "-o", out, cwd=parts)
    return out


def patchelf(path):
    tools.output(tools.need("patchelf"), "--set-rpath", "$ORIGIN/" + "long" * 100, path)
    tools.output(tools.need("patchelf"), "--add-needed", "libm.so.6", path)
    return path


def symbols(path, table=".symtab"):
    with path.open("rb") as file:
        return {s.name: (s["st_value"], s["st_size"]) for s in ELFFile(file).get_section_by_name(table).iter_symbols()}
