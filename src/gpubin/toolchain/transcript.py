"""What a compiler run with `-v` says it did, told apart from its warnings and errors.

There is no specification: this follows what clang and nvcc print.
"""

import os
import re
import shlex
from typing import NamedTuple

from gpubin.io.output import read_or_empty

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


def parse(log: str) -> Transcript:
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
                found.steps.append(_clang_words(match[2]) if match[2] else words(match[1] or match[3] or ""))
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
    return found._replace(messages="\n".join(messages).strip("\n"), steps=steps, search=search, unplaced=unplaced)


def _clang_words(line: str) -> list[str]:
    return [plain or re.sub(r"\\(.)", r"\1", quoted) for quoted, plain in _CLANG_WORD.findall(line)]


def words(line: str) -> list[str]:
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
