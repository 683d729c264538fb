"""One kernel's instructions, through llvm-objdump.

The instructions' syntax: https://llvm.org/docs/AMDGPUInstructionSyntax.html
"""

import re

from msgspec.structs import replace

from gpubin.errors import UnsupportedError
from gpubin.hosts.elf.read import STT_FUNC, SYMBOL_TABLES, Elf, string_at
from gpubin.io.span import Span, text
from gpubin.model import Instruction, Kernel
from gpubin.vendors.amd import targets
from gpubin.vendors.tools import Listing, Run, Tool

_OBJDUMP = Tool(
    "llvm-objdump",
    "apt install llvm, or conda install -c conda-forge llvm-tools",
    in_packages=("_rocm_sdk_*/lib/llvm/bin",),
    in_toolkits=("$ROCM_PATH/llvm/bin", "$HIP_PATH/bin", "/opt/rocm/llvm/bin", "/opt/rocm-*/llvm/bin"),
    numbered=True,
    refusal=r".*is not a recognized processor.*|error decoding .*is not supported",
)
_V2_KERNEL = 10
_INSTRUCTION = re.compile(r"\s+(\S.*?)\s*// ([0-9A-F]{8,}):[ 0-9A-F]*(?:<(.*?)(?:\+0x([0-9a-f]+))?>)?")
_SYMBOL = re.compile(r"([0-9a-f]{8,}) <(.*)>:")
# A stack slot has no address register. Older targets reach it through a buffer.
_SCRATCH = re.compile(
    r"scratch_(?:load\w+ \S+|store\w+) off,|buffer_(?:load|store)_\w+ \S+ off, s\[\d+:\d+\], (?:0|s\d+)\b"
)
_BRANCH = re.compile(r"(s_c?branch\w*|s_call_\w+ \S+) .*")
_GET_PC = re.compile(r"s_get_?pc_[bi]64 s\[(\d+):(\d+)\]")
_ADD_LITERAL = re.compile(r"(s_add\w* (s\d+|s\[\d+:\d+\]), \2, )(?:-?\d\w*|lit(?:64)?\(.*\))")
_PADDING = ("s_code_end", "s_nop 0")


def listing(span: Span, kernel: Kernel, target: str | None, run: Run) -> Listing:
    section, start, end = _place(span, kernel.name)
    # A range, since --disassemble-symbols stops at the first label of hand-written assembly.
    arguments = ["-d", "-z", f"--section={section}", f"--start-address={start}", f"--stop-address={end}"]
    arguments += [f"--mcpu={targets.split(target)[0]}"] if target else []
    instructions = _parsed(run(_OBJDUMP, arguments, span.view()), start, kernel.name)
    if not instructions:
        raise UnsupportedError(span.location(), f"llvm-objdump printed no instructions for {kernel.name}")
    instructions = _with_spills(instructions, kernel)
    return Listing(instructions, _comparable(instructions), _spill_note(kernel))


def _place(span: Span, name: str) -> tuple[str, int, int]:
    """The section of a kernel's code, and its first and last address."""
    elf = Elf(span)
    sections = elf.section_headers()
    for table in sections:
        if table.sh_type not in SYMBOL_TABLES or table.sh_link >= len(sections):
            continue
        names = elf.contents(sections[table.sh_link], "symbol names").read()
        code = [each for each in elf.symbols(table) if each[1] & 15 in (STT_FUNC, _V2_KERNEL)]
        for offset, _, _, index, start, size in code:
            if 0 < index < len(sections) and names.startswith(f"{name}\0".encode(), offset):
                section = sections[index]
                # Assembly with no .size directive reaches to the next function.
                later = (each[4] for each in code if each[3] == index and each[4] > start)
                end = start + size if size else min(later, default=section.sh_addr + section.sh_size)
                return text(string_at(elf.section_names(), section.sh_name)), start, end
    raise UnsupportedError(span.location(), f"no symbol says where the code of {name} is")


def _parsed(output: str, start: int, name: str) -> list[Instruction]:
    """Addresses count from the kernel's start, as those of branch targets do."""
    instructions = []
    labels: list[str] = []
    for line in output.splitlines():
        if match := _INSTRUCTION.match(line):
            words = " ".join(match[1].split())
            if match[3]:
                words += f" <{'' if match[3] == name else match[3]}+0x{match[4] or 0}>"
            instructions.append(Instruction(int(match[2], 16) - start, words, False, tuple(labels)))
            labels = []
        elif (symbol := _SYMBOL.fullmatch(line)) and symbol[2] != name:
            labels.append(symbol[2])
    return instructions


def _has_vector_spills(kernel: Kernel) -> bool:
    return (kernel.spills or 0) > (kernel.scalar_spills or 0)


def _with_spills(instructions: list[Instruction], kernel: Kernel) -> list[Instruction]:
    operands = [each.text.replace(",", " ").split() for each in instructions]
    holders = {words[1] for words in operands if words[0] == "v_writelane_b32"} if kernel.scalar_spills else set()

    def is_spill(each: Instruction, words: list[str]) -> bool:
        if words[0] in ("v_writelane_b32", "v_readlane_b32"):
            return not holders.isdisjoint(words[1:3])
        return _has_vector_spills(kernel) and _SCRATCH.match(each.text) is not None

    return [replace(one, spill=is_spill(one, words)) for one, words in zip(instructions, operands, strict=True)]


def _spill_note(kernel: Kernel) -> str | None:
    if not kernel.spills:
        return None
    notes = ["The code object counts spills but does not say where they are, so the marks are inferred."]
    if _has_vector_spills(kernel):
        notes.append("Every access to a fixed stack slot is marked, a local array's too. Spills to AGPRs are not.")
    if kernel.scalar_spills:
        notes.append("Every v_writelane is marked as an SGPR spill, with each v_readlane of the same VGPR.")
    return " ".join(notes)


def _comparable(instructions: list[Instruction]) -> list[str]:
    texts = []
    # The registers that hold the program counter, until a distance is added to them.
    pending: set[str] = set()
    for each in instructions:
        words = each.text
        if counter := _GET_PC.match(words):
            pending |= {f"s{counter[1]}", f"s{counter[2]}", f"s[{counter[1]}:{counter[2]}]"}
        elif (added := _ADD_LITERAL.fullmatch(words)) and added[2] in pending:
            words = added[1] + "<distance>"
            covered = set(re.findall(r"\d+", added[2]))
            pending = {register for register in pending if covered.isdisjoint(re.findall(r"\d+", register))}
        elif branch := _BRANCH.fullmatch(words):
            words, pending = f"{branch[1]} <label>", set()
        texts.append(words)
    while texts and texts[-1] in _PADDING:
        texts.pop()
    return texts
