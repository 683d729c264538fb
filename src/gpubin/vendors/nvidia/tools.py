"""Using NVIDIA's programs: nvdisasm to list a kernel's instructions, and ptxas to compile PTX as the driver would.

PTX is listed from its own text. nvdisasm's output: https://docs.nvidia.com/cuda/cuda-binary-utilities/#nvdisasm
"""

import re
from collections.abc import Callable, Sequence

from gpubin.errors import UnsupportedError
from gpubin.hosts.elf.read import Elf
from gpubin.io.limits import Limits
from gpubin.io.span import Span
from gpubin.model import Instruction, Kernel, Location, Version
from gpubin.vendors.entry import Addition
from gpubin.vendors.interface import Image
from gpubin.vendors.nvidia import compat, ptx, targets
from gpubin.vendors.tables import gpu_table
from gpubin.vendors.tools import Listing, Order, Precompiler, Release, Run, Tool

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

_FOR_A_LINK = ("compile-only", "c", "extensible-whole-program", "ewp")
_NEEDS_LINK = "it needs a device link"
# The last release of each major version that has a package name of its own.
_PACKAGES = {(11, 8): "nvidia-cuda-nvcc-cu11", (12, 9): "nvidia-cuda-nvcc-cu12"}


def _cuda_tool(name: str) -> Tool:
    return Tool(
        name,
        "pip install 'gpubin[nvidia-tools]'",
        # CUDA 13's wheels share one folder, and CUDA 12's each have their own. Triton brings copies.
        in_packages=("nvidia/cu[0-9]*/bin", "nvidia/cuda_*/bin", "triton/backends/nvidia/bin"),
        in_toolkits=("$CUDA_HOME/bin", "$CUDA_PATH/bin", "/usr/local/cuda/bin", "/usr/local/cuda-*/bin"),
    )


def cubin_listing(span: Span, kernel: Kernel, _: str | None, run: Run) -> Listing:
    output = run(_cuda_tool("nvdisasm"), ["-c", "-fun", str(_symbol_index(span, kernel.name))], span.view())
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
    code = (own_name.sub("<kernel>", line) for line in plain if not _PTX_DEBUG.match(line))
    comparable = [_PTX_NUMBERING.sub(r"\1", line) for line in code]
    return Listing([Instruction(None, line) for line in lines], comparable)


def _target(source: str, device: str, rivals: Sequence[str]) -> str:
    plain = f"sm_{targets.number(device)}"
    if f"{plain}a" in rivals:
        return f"{plain}a"
    return plain + (source[-1] if source.endswith(("a", "f")) else "")


def _level(release: Version) -> int:
    return compat.need(Image("cubin", None, toolkit=release)).at_least


def _identify(ask: Callable[[str], str]) -> Release | None:
    banner = ask("--version")
    found = re.search(r"(?s)Ptx optimizing assembler.*release (\d+)\.(\d+)", banner)
    if found is None:
        return None
    version = int(found[1]), int(found[2])
    known = frozenset(re.findall(r"'(sm_\d+[af]?)'", ask("--help")))
    return Release(version, known, _level(version), " ".join(banner[found.start(1) :].split()))


def _objection(release: Release, order: Order) -> str | None:
    if release.version < compat.first_release_for(order.version):
        return f"does not know PTX {order.version}"
    if order.target not in release.targets:
        return f"does not know {order.target}"
    if order.level is not None and order.level < release.level:
        return f"writes code that needs driver {release.level}"
    return None


def _package(order: Order) -> str | None:
    first, last = compat.toolkits_for(targets.home_gpu(order.target))
    if first is None:
        return None
    # `a` targets came with CUDA 12.0, and `f` targets with 12.9.
    suffix = {"a": (12, 0), "f": (12, 9)}.get(order.target[-1], first)
    oldest = max(first, suffix, compat.first_release_for(order.version))
    release = next((each for each in _PACKAGES if each >= oldest), oldest)
    if (last and release[0] > last) or (order.level is not None and order.level < _level(release)):
        return None
    return f"{_PACKAGES.get(release, 'nvidia-cuda-nvcc')}=={release[0]}.{release[1]}.*"


def _arguments(options: str | None, target: str) -> list[str] | str:
    """Stored options come from the input, so only those that the table lists are passed on."""
    allowed = gpu_table("nvidia", "ptx")["options"]
    flags, words = [], iter((options or "").split())
    for word in words:
        flag, equals, value = re.sub(r"^-([Om])(\d+)$", r"-\1=\2", word).partition("=")
        name = flag.lstrip("-") if flag.startswith("-") else ""
        if name in _FOR_A_LINK:
            return f"{_NEEDS_LINK}: it was built with {flag}"
        if name in ("arch", "gpu-name"):
            value = value or next(words, "")
        elif name in allowed["with_value"]:
            flags.append(f"{flag}={value or next(words, '')}")
        elif name in allowed["switches"]:
            flags.append(flag + equals + value)
        else:
            return f"its stored option {word!r} is not one that gpubin passes to ptxas"
    return [f"-arch={target}", *flags, "in", "-o", "out"]


def _failure(messages: str, succeeded: bool) -> str | None:
    lines = [" ".join(line.split()) for line in messages.splitlines()]
    # For a variable this is only a warning, and the result would have a private copy of it.
    if unresolved := [line for line in lines if "Unresolved extern" in line]:
        return f"{_NEEDS_LINK}: {unresolved[0]}"
    errors = [line for line in lines if re.search(r"\b(error|fatal) ?:", line)] or lines
    return None if succeeded else "ptxas rejects it: " + "; ".join(errors[:3])[:600]


def addition(cubin: bytes, target: str, source_codec: str) -> Addition:
    span = Span.of(cubin, Location("the output of ptxas"))
    sections = Elf(span).sections(Limits().meter(span))
    repeated = [each for each in sections if each.name == ".nv.compat" and int(targets.architecture(target)) >= 100]
    attributes = b"".join(span.read(each.offset, each.size) for each in repeated)
    # Every driver and runtime that reads a compressed entry reads LZ4. The minor version is the ELF's ABI version.
    codec = "none" if source_codec == "none" else "lz4"
    return Addition(target, cubin, (1, cubin[8]), codec, attributes)


def precompiler() -> Precompiler:
    return Precompiler(
        tool=_cuda_tool("ptxas"),
        reads="ptx",
        writes="cubin",
        target=_target,
        identify=_identify,
        objection=_objection,
        package=_package,
        arguments=_arguments,
        failure=_failure,
        addition=addition,
    )
