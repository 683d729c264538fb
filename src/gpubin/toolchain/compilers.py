"""Finding clang, hipcc and nvcc, the command line and environment that each is given, and what it says that it did.

What they print with `-v` has no specification.
"""

import glob
import os
import re
import shlex
import shutil
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from gpubin.errors import InputError, UsageError
from gpubin.io.output import absolute, read_or_empty
from gpubin.io.span import escaped
from gpubin.toolchain.plan import is_ptx, vendor_of

_IN_ROCM = ("bin/amdclang++", "llvm/bin/clang++", "lib/llvm/bin/clang++", "bin/clang++", "bin/hipcc")
_MISSING = {
    "amd": "no HIP compiler: found no amdclang++, clang++ or hipcc under ROCM_PATH or on PATH",
    "nvidia": "no CUDA compiler: found no nvcc under CUDA_PATH or CUDA_HOME, or on PATH",
}
BUILD_ID = re.compile(r"sha1|md5|fast|uuid|none|0x(?:[0-9a-fA-F]{2})+")
_HIP_ONLY = ("-nogpu", "--no-offload", "--offload-", "--rocm-", "--hip-", "-mcode-object-version", "-mwavefrontsize")
_EITHER = (
    r"CPATH|C_INCLUDE_PATH|CPLUS_INCLUDE_PATH|COMPILER_PATH|GCC_EXEC_PREFIX|SOURCE_DATE_EPOCH|LD_LIBRARY_PATH|"
    r"LD_PRELOAD|CCC_\w+|CLANG_\w+"
)
_VARIABLES = {
    "amd": re.compile(rf"{_EITHER}|(?:HIP|HIPCC|HCC|ROCM|LLVM)_(?!VISIBLE)\w+|DEVICE_LIB_PATH|HSA_PATH"),
    "nvidia": re.compile(rf"{_EITHER}|(?:NVCC|NVVM|NVVMIR|CICC|CUDAFE|PTXAS|OCG)_\w+|(?:SYSTEM_)?INCLUDES"),
}
_SETTING = re.compile(r"#\$ (\w+)=(.*)")
# nvcc's steps, clang's steps, and the one step of the gcc that preprocesses for nvcc.
_STEP = re.compile(r'#\$ (?!--)(.*)| ("[^"]+" -.*)| (\S+/cc1(?:plus)? -.*)')
_IGNORED = re.compile(r'ignoring (?:nonexistent|duplicate) directory "(.*)"')
_CONFIG = re.compile(r"Configuration file: (.*)")
_HOME = re.compile(r"InstalledDir: (.*)")
_ROCM = re.compile(r"ROCm installation search path.*?: (.*)|Found HIP installation: (.*), version .*")
_CHATTER = re.compile(
    r"#\$ |# --error|(?:\S.* )?clang(?: -cc1)? version \d|gcc version \d|Using built-in specs|End of search list|"
    r"(?:Target|Thread model|Configured with|Build config|Supported LTO compression algorithms):|"
    r"(?:Found candidate|Selected) GCC installation:|(?:Candidate|Selected) multilib:|Found CUDA installation:|"
    r"(?:System|User) configuration file directory:|(?:COLLECT_\w+|OFFLOAD_TARGET_\w+|COMPILER_PATH|LIBRARY_PATH)=|"
    r" \(in-process\)|  as it is a non-system directory"
)
# clang quotes only for a space, a double quote, a backslash or a dollar, so a shell would read its steps otherwise.
_CLANG_WORD = re.compile(r'"((?:\\.|[^"\\])*)"|([^ ]+)')
_DEPENDENCY = re.compile(r"(?:\\[ #]|\S)+")


class CompileRecipe(NamedTuple):
    """What the compiles of one build share."""

    compilers: dict[str, str]
    """By vendor."""
    include: Sequence[str]
    define: Sequence[str]
    flags: Sequence[str]
    asan: bool
    build_id: str
    save_temps: bool


def choose(given: Sequence[str], vendors: Collection[str]) -> dict[str, str]:
    """A compiler for each vendor: one that was given, or else one that is installed."""
    chosen: dict[str, str] = {}
    for name in given:
        path = shutil.which(name)
        if path is None:
            why = "it is not an executable file" if os.path.lexists(name) else "no such program"
            raise InputError(f"{name}: cannot run the compiler: {why}")
        vendor = _vendor_in(os.path.basename(path))
        if vendor is None and len(vendors) == 1:
            [vendor] = vendors
        vendor = vendor or _vendor_in(os.path.basename(os.path.realpath(path)) + script_text(path))
        if vendor is None:
            raise UsageError(f"cannot tell which targets {name} is for; put clang, hipcc or nvcc in its name")
        if vendor in chosen:
            raise UsageError(f"{chosen[vendor]} and {name} are compilers for the same targets; give one")
        if vendor not in vendors and len(given) == 1:
            needs = "gfx targets need clang or hipcc" if vendor == "nvidia" else "sm_ and compute_ targets need nvcc"
            raise UsageError(f"{name} compiles for none of these targets: {needs}")
        chosen[vendor] = absolute(path)
    return {vendor: chosen.get(vendor) or _installed(vendor) for vendor in vendors}


def _vendor_in(text: str) -> str | None:
    amd, nvidia = "clang" in text or "hipcc" in text, "nvcc" in text
    return None if amd == nvidia else "amd" if amd else "nvidia"


def script_text(path: str) -> str:
    """A script less its comment lines; nothing for any other file."""
    data = read_or_empty(path, 1 << 20)[2:] if read_or_empty(path, 2) == b"#!" else b""
    return re.sub(r"(?m)^\s*#.*", "", os.fsdecode(data))


def _installed(vendor: str) -> str:
    for name in _candidates(vendor):
        if path := shutil.which(name):
            return absolute(path)
    raise InputError(f"{_MISSING[vendor]}; name one with --compiler")


def _candidates(vendor: str) -> Iterator[str]:
    if vendor == "nvidia":
        roots = filter(None, map(os.environ.get, ("CUDA_PATH", "CUDA_HOME")))
        yield from (*(os.path.join(root, "bin", "nvcc") for root in roots), "nvcc", "/usr/local/cuda/bin/nvcc")
        return
    if root := os.environ.get("ROCM_PATH"):
        yield from (os.path.join(root, name) for name in _IN_ROCM)
    yield from ("amdclang++", "clang++")
    # Debian installs each release under its number alone.
    numbers = {name[8:] for folder in os.get_exec_path() for name in glob.glob("clang++-*", root_dir=folder)}
    yield from (f"clang++-{number}" for number in sorted(filter(str.isdecimal, numbers), key=int, reverse=True))
    yield from ("hipcc", "clang", *(os.path.join("/opt/rocm", name) for name in _IN_ROCM))


def arguments(recipe: CompileRecipe, target: str) -> list[str]:
    """All that decides the code, but for the compiler and the source. The caller's flags come last, and so win."""
    own = [*(f"-I{os.path.realpath(folder)}" for folder in recipe.include), *(f"-D{each}" for each in recipe.define)]
    if vendor_of(target) == "nvidia":
        # nvcc reads a comma as the start of another folder or definition.
        own = [f'-I"{word[2:]}"' if word.startswith("-I") and "," in word else word for word in own]
        own = [re.sub(r"(?<!\\),", r"\\,", word) if word.startswith("-D") else word for word in own]
        flags = [flag for flag in recipe.flags if "amd" not in recipe.compilers or not flag.startswith(_HIP_ONLY)]
        return ["-cubin" if target.startswith("sm_") else "-ptx", f"-arch={target}", *own, *flags]
    words = ["-c", "-O3", "--cuda-device-only", f"--offload-arch={target}", "--no-gpu-bundle-output"]
    # The default compilation unit id is a hash of the command line, output name included.
    words.append("-fuse-cuid=none")
    if recipe.build_id != "none":
        words += ["-Xoffload-linker", f"--build-id={recipe.build_id}"]
    if "generic" in target:
        words.append("-mcode-object-version=6")
    if recipe.asan:
        words.append("-fsanitize=address")
    return [*words, *own, *recipe.flags]


def command(recipe: CompileRecipe, source: str, target: str, output: str, depends: str) -> list[str]:
    """One compile, which also reports what it ran, where it looked for headers and which it read."""
    vendor = vendor_of(target)
    if vendor == "nvidia":
        report = ["-v"] if is_ptx(source) else ["-v", "-Xcompiler=-v", "-MD", "-MF", depends, "-MT", "x", "-x", "cu"]
        # Always, since a -G cubin records the name of its PTX file, which would otherwise hold a process id.
        report += ["--keep", "--keep-dir", os.path.dirname(output)]
    else:
        # In a device-only compile, clang 22's driver drops -MD.
        report = ["-v", "--print-rocm-search-dirs"]
        for word in ("-dependency-file", depends, "-MT", "x", "-sys-header-deps"):
            report += ["-Xclang", word]
        report += ["-x", "hip"]
        report += ["-save-temps=obj"] if recipe.save_temps else []
    return [recipe.compilers[vendor], *arguments(recipe, target), *report, source, "-o", output]


def environment(scratch: str) -> dict[str, str]:
    # Otherwise hipcc hands the job to an nvcc that it finds, and gcc translates the lines that we read.
    return {**os.environ, "HIP_PLATFORM": "amd", "LANGUAGE": "C", "TMPDIR": scratch}


def variables(vendor: str) -> dict[str, str]:
    """The environment variables that can change a compile."""
    return {name: value for name, value in sorted(os.environ.items()) if _VARIABLES[vendor].fullmatch(name)}


class Transcript(NamedTuple):
    messages: str
    steps: list[list[str]]
    """The programs that were run, each with its arguments."""
    settings: dict[str, str]
    """The variables that nvcc set for them."""
    search: list[str]
    """The header folders in the order searched; empty if the compiler did not say."""
    unplaced: list[str]
    """Header folders that were dropped as missing or repeated, so that their place in the order is not known."""
    configs: list[str]
    homes: list[str]
    """The folder of each clang that ran."""
    rocm: list[str]
    """Where clang looked for ROCm."""


def parse_log(log: str) -> Transcript:
    """What a compiler says it did, told apart from its warnings and errors."""
    found = Transcript("", [], {}, [], [], [], [], [])
    messages, listing = [], False
    for line in log.splitlines():
        if line.startswith("#include ") and line.endswith("search starts here:"):
            listing = True
        elif listing and line.startswith(" "):
            found.search.append(line[1:])
        else:
            listing = False
            if match := _SETTING.match(line):
                found.settings[match[1]] = match[2].strip()
            elif match := _STEP.match(line):
                found.steps.append(_clang_words(match[2]) if match[2] else shell_words(match[1] or match[3] or ""))
            elif match := _IGNORED.match(line):
                found.unplaced.append(match[1])
            elif match := _CONFIG.match(line):
                found.configs.append(match[1])
            elif match := _HOME.match(line):
                found.homes.append(match[1])
            elif match := _ROCM.match(line):
                found.rocm.append(match[1] or match[2] or "")
            elif not _CHATTER.match(line):
                messages.append(line)
    search = list(dict.fromkeys(found.search))
    unplaced = [folder for folder in dict.fromkeys(found.unplaced) if folder not in search]
    steps = list(filter(None, found.steps))
    said = escaped("\n".join(messages).strip("\n"))
    return found._replace(messages=said, steps=steps, search=search, unplaced=unplaced)


def _clang_words(line: str) -> list[str]:
    return [plain or re.sub(r"\\(.)", r"\1", quoted) for quoted, plain in _CLANG_WORD.findall(line)]


def shell_words(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError:
        return line.split()


def dependencies(path: str) -> list[str]:
    """The files that a makefile's first rule depends on; none if there is no such makefile."""
    text = os.fsdecode(read_or_empty(path))
    rule = re.sub(r"\\\r?\n", " ", text).partition("\n")[0].partition(": ")[2]
    names = (re.sub(r"\\([ #])", r"\1", name).replace("$$", "$") for name in _DEPENDENCY.findall(rule))
    return list(dict.fromkeys(names))
