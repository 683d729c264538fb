"""AMD code objects and kernels according to clang-offload-bundler, llvm-objdump and llvm-readelf."""

import re

from tests.support import tools
from tests.support.oracles import Object
from tests.support.oracles.sections import section_bytes

PLAIN_MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"


def objects(path, folder) -> list[Object]:
    """Extract the code objects of a linked library into the empty `folder`, and read their kernels."""
    found = []
    for number, data in enumerate(bundles(path)):
        bundle = folder / f"{number}.bundle"
        bundle.write_bytes(data)
        # Each tool exits 0 with wrong bytes on the other's kind: objdump for any compressed bundle, and the
        # bundler for processors that it no longer knows (asked for gfx940, it writes the gfx941 object).
        found += _with_objdump(bundle) if data.startswith(PLAIN_MAGIC) else _with_bundler(bundle)
    functions = kernels(*(file for _, file in found))
    return [
        Object("amdgpu", entry[entry.index("gfx") :], file, listed)
        for (entry, file), listed in zip(found, functions, strict=True)
    ]


def _tool(name):
    # Older releases read neither version 3 compressed bundles nor, in objdump, bundles at all.
    return tools.llvm_tool(name, oldest=22)


def _with_objdump(bundle):
    # objdump wants an ELF host, which a Windows library is not.
    host = bundle.with_suffix(".o")
    wrap = ("--input-target=binary", "--output-target=elf64-x86-64", "--rename-section=.data=.hip_fatbin")
    tools.output(_tool("llvm-objcopy"), *wrap, bundle, host)
    tools.output(_tool("llvm-objdump"), "--offloading", host)
    return [(file.name, file) for file in sorted(host.parent.glob(f"{host.name}.0.hip*"))]


def _with_bundler(bundle):
    command = (_tool("clang-offload-bundler"), "--type=o", f"--input={bundle}")
    ids = [entry for entry in tools.output(*command, "--list").split() if not entry.startswith("host-")]
    files = [bundle.with_suffix(f".{index}.hsaco") for index in range(len(ids))]
    tools.output(*command, "--unbundle", f"--targets={','.join(ids)}", *(f"--output={file}" for file in files))
    return list(zip(ids, files, strict=True))


def bundles(path) -> list[bytes]:
    """The bundles of `.hip_fatbin`, cut apart because the tools stop at, or miss, later ones."""
    data = section_bytes(path, ".hip_fatbin")
    starts = re.compile(PLAIN_MAGIC + b"|CCOB[\2\3]\0")
    pieces, end = [], 0
    while match := starts.search(data, end):
        start = match.start()
        if match[0] == PLAIN_MAGIC:
            following = starts.search(data, match.end())
            end = following.start() if following else len(data)
        else:
            width = 4 if match[0] == b"CCOB\2\0" else 8
            end = start + int.from_bytes(data[start + 8 : start + 8 + width], "little")
        pieces.append(data[start:end])
    return pieces


def kernels(*files) -> list[list[dict]]:
    """The kernels of each code object (version 3 or later). One process serves all, since starting it costs most."""
    text = tools.output(tools.llvm_tool("llvm-readelf"), "--notes", "--dyn-syms", "--wide", *files)
    reports = re.split(r"^File: .*$", text, flags=re.M)[1:] if len(files) > 1 else [text]
    return [_kernels(report) for report in reports]


def _kernels(report):
    # The YAML is regular enough to read by indentation, which is many times faster than a YAML parser.
    code_sizes = {name: int(size, 0) for size, name in re.findall(r"^ *\d+: \w+ +(\w+) FUNC .* (\S+)$", report, re.M)}
    listings = re.findall(r"^amdhsa\.kernels:\n((?: .*\n)*)", report, re.M)
    return [
        _kernel("    " + text, code_sizes)
        for listing in listings
        for text in re.split(r"^  - ", listing, flags=re.M)[1:]
    ]


def _kernel(text, code_sizes):
    fields = dict(re.findall(r"^    \.(\w+): +(.*)", text, re.M))
    name = fields["name"].strip("'")
    arguments = [
        dict(re.findall(r"\.(\w+): +(\S+)", part)) for part in re.split(r"^      - (?=\.)", text, flags=re.M)[1:]
    ]
    required = re.search(r"\.reqd_workgroup_size:" + r"\s+- (\d+)" * 3, text)

    def number(key):
        return int(fields[key]) if key in fields else None

    spills = (number("vgpr_spill_count"), number("sgpr_spill_count"))
    return {
        "name": name,
        "is_kernel": True,
        "registers": number("vgpr_count"),
        "scalar_registers": number("sgpr_count"),
        "accumulator_registers": number("agpr_count"),
        "stack_bytes": number("private_segment_fixed_size"),
        "dynamic_stack": {"true": True, "false": False, None: None}[fields.get("uses_dynamic_stack")],
        "shared_bytes": number("group_segment_fixed_size"),
        "spills": None if None in spills else sum(spills),
        "scalar_spills": spills[1],
        "param_bytes": number("kernarg_segment_size"),
        "code_bytes": code_sizes[name],
        "max_threads": number("max_flat_workgroup_size"),
        "required_threads": required and [int(size) for size in required.groups()],
        "wavefront_size": number("wavefront_size"),
        "params": [(int(a["offset"]), int(a["size"]), a["value_kind"].startswith("hidden_")) for a in arguments],
    }
