"""One kernel's instructions: a cubin's through nvdisasm, and PTX's from its own text.

nvdisasm's output: https://docs.nvidia.com/cuda/cuda-binary-utilities/#nvdisasm
"""

import re

from gpubin.errors import UnsupportedError
from gpubin.hosts.elf.read import Elf
from gpubin.io.span import Span
from gpubin.model import Instruction, Kernel
from gpubin.vendors.listing import Listing, Run
from gpubin.vendors.nvidia import ptx
from gpubin.vendors.nvidia.tools import cuda_tool

_INSTRUCTION = re.compile(r"\s*/\*([0-9a-f]{4,})\*/\s+(\S.*)")
_LABEL = re.compile(r"(\S+):")
_SPILL = '(*"SpillRefill"*)'
_LOCAL_LABEL = re.compile(r"\.L_(?:x_)?\d+")
# Bank 4 is the module's table of addresses, whose order changes when another kernel uses another variable.
_ADDRESS_SLOT = re.compile(r"c\[0x4\]\[(?:0x[0-9a-f]+|U?RZ)\]")
_TABLE_BASE = re.compile(r"(\b(?:BRXU?|JMXU?|CALL\.REL\S*) U?R\d+,?) -?0x[0-9a-f]+")
_HELPER_NUMBER = re.compile(r"(?<=\$__internal_)\d+")
_CONSTANT_MOVE = re.compile(r"((?:@\S+ )?(?:MOV R\d+|IMAD\.MOV\.U32 R\d+, RZ, RZ), )(0x[0-9a-f]+)")
_PTX_NUMBERING = re.compile(r"(\bBB|__BB|__local_depot|\bprototype_|\$str|__unnamed_)[\d_$]*")
_PTX_DEBUG = re.compile(r"\.loc\s|\$?L_*(?:tmp|func_begin|func_end)\d+:")


def cubin_listing(span: Span, kernel: Kernel, _: str | None, run: Run) -> Listing:
    output = run(cuda_tool("nvdisasm"), ["-c", "-fun", str(_symbol_index(span, kernel.name))], span.view())
    lines = output.splitlines()
    used = {label for line in lines if _INSTRUCTION.match(line) for label in _LOCAL_LABEL.findall(line)}
    instructions = []
    labels: list[str] = []
    for line in lines:
        if match := _INSTRUCTION.match(line):
            text = " ".join(match[2].replace(_SPILL, "").split()).rstrip("; ")
            instructions.append(Instruction(int(match[1], 16), text, _SPILL in line, tuple(labels)))
            labels = []
        # Each annotation gets a label too, which nothing jumps to. A callee's starts with a dollar.
        elif (label := _LABEL.fullmatch(line)) and (label[1] in used or label[1].startswith("$")):
            labels.append(label[1])
    if not instructions:
        raise UnsupportedError(span.location(), f"nvdisasm printed no instructions for {kernel.name}")
    return Listing(instructions, _comparable(instructions, kernel.name), _spill_note(kernel, instructions))


def _symbol_index(span: Span, name: str) -> int:
    elf = Elf(span)
    names, wanted = elf.section_names(), f".text.{name}\0".encode()
    for start, _, _, _, _, info in elf.brief_sections():
        if names.startswith(wanted, start):
            return info & 0xFFFFFF
    raise UnsupportedError(span.location(), f"the cubin has no section .text.{name}")


def _spill_note(kernel: Kernel, instructions: list[Instruction]) -> str | None:
    if any(each.spill for each in instructions):
        return "The marks are those that ptxas recorded for spills and refills."
    if kernel.spills:
        return "The kernel spills, but this nvdisasm does not print which instructions do."
    if kernel.spills is None and any(re.search(r"\b(?:STL|LDL)\b", each.text) for each in instructions):
        return "This cubin does not record spills, so any STL or LDL may be one."
    return None


def _comparable(instructions: list[Instruction], name: str) -> list[str]:
    texts = [each.text for each in instructions]
    for index, call in enumerate(instructions[:-1]):
        if "CALL.REL" in call.text:
            # The caller passes the return address as a plain number.
            for before in range(index - 1, max(index - 64, -1), -1):
                move = _CONSTANT_MOVE.fullmatch(texts[before])
                if move and int(move[2], 16) == instructions[index + 1].address:
                    texts[before] = move[1] + "<return>"
                    break
    while texts and texts[-1] == "NOP":
        texts.pop()
    return [_masked(text, name) for text in texts]


def _masked(text: str, name: str) -> str:
    text = re.sub(rf"(?<=[($]){re.escape(name)}(?=[)$ ])", "<kernel>", text) if name in text else text
    text = _ADDRESS_SLOT.sub("c[0x4][<address>]", _LOCAL_LABEL.sub("<label>", text))
    return _HELPER_NUMBER.sub("", _TABLE_BASE.sub(r"\1 <base>", text))


def ptx_listing(span: Span, kernel: Kernel, _: str | None, __: Run) -> Listing:
    lines = [line.expandtabs(4).rstrip() for line in ptx.kernel_text(span, kernel.name).splitlines() if line.strip()]
    own_name = re.compile(rf"(?<![\w.%]){re.escape(kernel.name)}(?=_param_|\s*\()")
    plain = (" ".join(line.split()) for line in lines)
    comparable = [
        _PTX_NUMBERING.sub(r"\1", own_name.sub("<kernel>", line)) for line in plain if not _PTX_DEBUG.match(line)
    ]
    return Listing([Instruction(None, line) for line in lines], comparable)
