"""CUDA code objects and functions according to cuobjdump."""

import re
from pathlib import Path

from tests.support import tools
from tests.support.oracles import Object

FATBIN_START = bytes.fromhex("50ed55ba 0100 1000")
ET_REL = b"\1\0"


def objects(path, folder, version="13.5") -> list[Object]:
    """Extract every cubin and PTX module into the empty `folder`, and read the functions' resources."""
    tool = tools.cuobjdump(version)
    path = Path(path).absolute()
    if path.suffix in (".dll", ".lib", ".pyd"):
        path = carve(path, folder / "carved.fatbin")
    files = {
        "elf": iter(_extract(tool, "-xelf", path, folder)),
        "ptx": iter(_extract(tool, "-xptx", path, folder)),
    }
    found = []
    parts = re.split(r"^Fatbin (\w+) code:$", tools.output(tool, "-all", "-res-usage", path), flags=re.M)
    for kind, report in zip(parts[1::2], parts[2::2], strict=True):
        # File names drop the `f` of a family target; this line keeps it.
        number = re.search(r"^arch = sm_(\w+)", report, re.M)[1]
        file = next(files[kind])
        if kind == "elf":
            found.append(Object("cubin", f"sm_{number}", file, _resources(report)))
            _add_frames(found[-1], tool)
        else:
            # A forward declaration reaches a semicolon before any body.
            entries = re.findall(r"\.entry\s+([\w$]+)[^;{]*\{", file.read_text())
            found.append(Object("ptx", f"compute_{number}", file, [{"name": n, "is_kernel": True} for n in entries]))
    assert not any(next(rest, None) for rest in files.values()), "-res-usage left out an extracted object"
    return found


def carve(path, out):
    """Copy the fatbinaries of a Windows file to `out`, since cuobjdump for Linux opens neither PE nor COFF."""
    data = path.read_bytes()
    with out.open("wb") as carved:
        end = 0
        while (start := data.find(FATBIN_START, end)) >= 0:
            end = start + 16 + int.from_bytes(data[start + 8 : start + 16], "little")
            carved.write(data[start:end])
    return out


def add_details(cubin: Object, version="13.5"):
    """Add what only `-elf` prints: code size, parameters, launch bounds and clusters. It costs 0.1 s per MB printed."""
    dump = tools.output(tools.cuobjdump(version), "-elf", cubin.path)
    code_sizes = {
        name: int(size, 16)
        for size, name in re.findall(r"^ *\w+ +\w+ +(\w+) .* PROGBITS .* \.text\.(\S+)$", dump, re.M)
    }
    registers = dict(re.findall(r"function: (\S+)\(0x\w+\)\s+register count: (\d+)", dump))
    attributes = dict(re.findall(r"^\.nv\.info\.(\S+)\n((?:(?!\.).*\n)*)", dump, re.M))
    kernels = _kernel_names(dump)
    for function in cubin.functions:
        name = function["name"]
        function.update(is_kernel=name in kernels, code_bytes=code_sizes[name])
        if name in kernels:
            function.update(_launch_facts(attributes[name]))
        elif function["registers"] == 0:
            # -res-usage prints 0 for a device function from sm_90 on, though the cubin records its count.
            function["registers"] = int(registers[name])


def _add_frames(cubin: Object, tool):
    """-res-usage prints a stack of 0 for relocatable code, whose frames only `-elf` shows."""
    with cubin.path.open("rb") as file:
        if file.read(18)[16:] != ET_REL:
            return
    dump = tools.output(tool, "-elf", cubin.path)
    frames = dict(re.findall(r"function: (\S+)\(0x\w+\)\s+frame size: (\w+)", dump))
    for function in cubin.functions:
        if function["stack_bytes"] == 0:
            function["stack_bytes"] = int(frames.get(function["name"], "0"), 0)


def _extract(tool, flag, path, folder):
    listing = tools.output(tool, "-all", flag, "all", path, cwd=folder)
    names = re.findall(r"^Extracting .*?\d+: (\S+)", listing, re.M)
    assert len(set(names)) == len(names), "cuobjdump wrote two objects under one name"
    return [folder / name for name in names]


def _resources(report):
    functions = []
    for name, line in re.findall(r"^ Function (\S+):\n +(.*)", report, re.M):
        columns = dict(word.split(":") for word in line.split())
        banks = re.findall(r"CONSTANT\[(\d+)\]:(\d+)", line)
        functions.append(
            {
                "name": name,
                "registers": int(columns["REG"]),
                "stack_bytes": None if columns["STACK"] == "UNKNOWN" else int(columns["STACK"]),
                "shared_bytes": int(columns["SHARED"]),
                "constant_banks": sorted((int(bank), int(size)) for bank, size in banks),
            }
        )
    return functions


def _kernel_names(dump):
    table = re.search(r"^\.section\s+\.symtab\n.*\n((?: .*\n)*)", dump, re.M)[1]
    symbols = [line.split() for line in table.splitlines()]
    # 13.5 names the entry flag of st_other; 12.9 prints the number.
    return {
        s[-1]
        for s in symbols
        if any("ENTRY" in word for word in s[3:-1]) or (s[4][:2] == "0x" and int(s[4], 16) & 0x10)
    }


def _launch_facts(text):
    def numbers(attribute):
        match = re.search(rf"EIATTR_{attribute}\n.*\n\tValue:\t(.*)", text)
        return match and [int(word, 16) for word in match[1].split()]

    params = re.findall(r"Ordinal : (\w+)\s+Offset +: (\w+)\s+Size +: (\w+)", text)
    params = sorted(tuple(int(number, 16) for number in param) for param in params)
    bounds = numbers("MAX_THREADS")
    return {
        "params": [(offset, size, False) for _, offset, size in params],
        "param_bytes": (numbers("CBANK_PARAM_SIZE") or [0])[0],
        "max_threads": bounds and bounds[0] * bounds[1] * bounds[2],
        "required_threads": numbers("REQNTID"),
        "cluster_size": numbers("CTA_PER_CLUSTER"),
        "max_cluster_blocks": (numbers("MAX_CLUSTER_RANK") or [None])[0],
    }
