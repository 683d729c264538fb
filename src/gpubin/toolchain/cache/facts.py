"""What a compile depended on, as facts that can be checked again without starting a compiler."""

import contextlib
import functools
import glob
import os
import re
import shutil
import stat
import time
from collections.abc import Callable, Iterator, Sequence

from gpubin.io.output import file_sha256
from gpubin.io.stamps import TICK_NS, is_settled
from gpubin.toolchain import compilers
from gpubin.toolchain.cache import inputs
from gpubin.toolchain.cache.inputs import UncacheableError
from gpubin.toolchain.cache.store import Observations, digest
from gpubin.toolchain.compilers import Transcript, script_text
from gpubin.toolchain.plan import is_ptx

# Hashing a compiler's 300 MB would take longer than the rest of a warm build.
_HASHED_PROGRAM_BYTES = 2 << 20
# Raise this whenever a new kind of input is tracked, so that entries recorded without it are not served.
_RULES = "3"
_REDIRECTION = re.compile(r">+\s*(?:\"[^\"]*\"|'[^']*'|\S+)")
_VARIABLE = re.compile(r"\$(?:ENV)?\{?'?([A-Z_][A-Z0-9_]*)\b")
_SHELL_OWN = {"PATH", "PWD", "OLDPWD", "SHLVL", "TMPDIR", "_"}
_DEBUG_INFO = ("-debug-info-kind", "-fcoverage-mapping", "-generate-line-info", "--generate-line-info")
_IN_GCC = ("lib*/gcc*/*/*/crtbegin.o", "lib*/*-*-*/gcc/*/*/crtbegin.o", "include/c++/*", "*-*-*/include/c++/*")
# Red Hat installs later releases beside the system's, and Gentoo chooses among several in a file.
_IN_SYSTEM = ("opt/rh/*toolset-*/root/usr/lib*/gcc/*/*/crtbegin.o", "etc/env.d/gcc/*")
_IN_ROCM = ["bin/.hipVersion", "share/hip/version", "../share/hip/version"]
_IN_ROCM += ["amdgcn/bitcode/ockl.bc", "lib*/amdgcn/bitcode/ockl.bc"]


def _file(path: str) -> str:
    try:
        return file_sha256(path) if os.path.isfile(path) else ""
    except OSError:
        return ""


def _program(path: str) -> str:
    try:
        status = os.stat(path)
    except OSError:
        return ""
    return _file(path) if status.st_size <= _HASHED_PROGRAM_BYTES else _identity(status)


def _identity(status: os.stat_result) -> str:
    # No tool can put back the time of the last change, as `cp -p` does the time of the last write.
    return f"{status.st_size} {status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"


def _matches(pattern: str) -> list[str]:
    return sorted(filter(os.path.exists, glob.glob(pattern)))


def _installed(pattern: str) -> str:
    found = []
    for path in _matches(pattern):
        with contextlib.suppress(OSError):
            status = os.stat(path)
            found.append(f"{path} {_identity(status) if stat.S_ISREG(status.st_mode) else ''}")
    return digest("\n".join(found)) if found else ""


_OBSERVE: dict[str, Callable[[str], str]] = {
    "rules": lambda _: _RULES,
    "program": _program,
    "command": lambda name: os.path.realpath(path) if (path := shutil.which(name)) else "",
    "variable": lambda name: digest(os.environ[name]) if name in os.environ else "",
    "folder": lambda _: os.getcwd(),
    "configs": lambda folder: " ".join(sorted(glob.glob("*.cfg", root_dir=folder))),
    "installed": _installed,
    "file": _file,
    "place": lambda path: "taken" if os.path.isfile(path) else "",
}
_CHANGED = {
    "rules": "the entry is from another version of gpubin",
    "program": "the compiler changed: {}",
    "command": "the compiler changed: {} is now another program",
    "variable": "the environment changed: {}",
    "folder": "the working folder changed",
    "configs": "the compiler changed: configuration files in {}",
    "installed": "what is installed changed: {}",
    "file": "{} changed",
    "place": "{} is new",
}


class Observer:
    """Looks at each thing once, since the targets of a build share nearly all of their inputs."""

    def __init__(self) -> None:
        self.observe = functools.cache(lambda kind, name: _OBSERVE[kind](name))

    def difference(self, facts: Observations) -> str | None:
        """The first fact that no longer holds."""
        if "rules" not in facts:
            return _CHANGED["rules"]
        for kind, recorded in facts.items():
            if kind not in _OBSERVE:
                return "the entry is from a later gpubin"
            for name, value in recorded.items():
                if (now := self.observe(kind, name)) != value:
                    return f"{name} is gone" if not now and kind in ("file", "place") else _CHANGED[kind].format(name)
        return None


class Recorder:
    """Gathers the facts of finished compiles. Make it before they start."""

    def __init__(self) -> None:
        # The wait separates files written just before the build from files written during it.
        time.sleep(TICK_NS / 1e9)
        self._start = time.time_ns()
        time.sleep(TICK_NS / 1e9)
        self._observe = Observer().observe
        self._directives = functools.cache(lambda path: inputs.directives_in(os.fsdecode(inputs.read_input(path))))

    def facts(self, command: list[str], source: str, read: list[str], told: Transcript, scratch: str) -> Observations:
        # PTX is not preprocessed, so it has no headers to list.
        listed = told.search and any(os.path.realpath(path) == os.path.realpath(source) for path in read)
        if not (told.steps and (listed or is_ptx(source))):
            raise UncacheableError("the compiler did not say which files it read")
        words = [*command[1:], *(word for step in told.steps for word in step[1:])]
        if "--build-id=uuid" in words:
            raise UncacheableError("a uuid build id is new every time")
        programs, commands, variables = _toolchain(command[0], told)
        found = inputs.named_files(command, told, list(_hidden_arguments(programs, variables, told)))
        named = [path for path in found.files if not path.startswith(scratch) and path not in programs]
        for path in sorted(set(named) - {source, *read}):
            inputs.check_self_contained(path)
        files = list(dict.fromkeys([*read, *named, *_device_libraries(told)]))
        directives = {path: self._directives(path) for path in read}
        directives[""] = inputs.directives_in(_as_directives(words))
        places = {*inputs.places(read, directives, told), *found.places} - set(files)
        if not told.settings:
            inputs.check_assembler_reads_nothing(told.steps, scratch)

        debug = any(word.startswith(_DEBUG_INFO) or word in ("-g", "-G") for word in words)
        paths = [*files, *filter(os.path.isfile, found.places), *told.search, *told.unplaced]
        relative = not all(map(os.path.isabs, paths))
        names = {
            "rules": ["version"],
            "program": programs,
            "command": commands,
            "variable": variables,
            "folder": ["."] if debug or relative else [],
            "configs": sorted({os.path.dirname(os.path.realpath(path)) for path in programs if "clang" in path}),
            "file": files,
            "place": sorted(places),
            "installed": _installations(told, found.words),
        }
        facts = {kind: {name: self._observe(kind, name) for name in each} for kind, each in names.items()}
        # After hashing, so that no edit can fall between the check and the hash.
        installed = [path for pattern in names["installed"] for path in _matches(pattern)]
        for path in (*programs, *files, *installed, *(path for path, taken in facts["place"].items() if taken)):
            self._check_settled(path)
        if unread := [path for path, value in facts["file"].items() if not value]:
            raise UncacheableError(f"{unread[0]} cannot be read")
        return facts

    def _check_settled(self, path: str) -> None:
        try:
            status = os.lstat(path)
            changed = max(status.st_ctime_ns, os.stat(path).st_ctime_ns if stat.S_ISLNK(status.st_mode) else 0)
        except OSError:
            raise UncacheableError(f"{path} cannot be read") from None
        if not is_settled(changed, self._start):
            raise UncacheableError(f"{path} changed during the compile")


def _as_directives(words: Sequence[str]) -> str:
    """The definitions and forced includes of a command line, as source text."""
    lines = []
    for before, word in zip(["", *words], words, strict=False):
        if before == "-D" or word.startswith("-D"):
            lines.append("#define " + word.removeprefix("-D").replace("=", " ", 1))
        elif before in ("-include", "-imacros"):
            lines.append(f'#include "{word}"')
    return "\n".join(lines)


def _hidden_arguments(programs: Sequence[str], variables: Sequence[str], told: Transcript) -> Iterator[list[str]]:
    """What the environment and wrappers add to the command line."""
    own = compilers.variables("nvidia" if told.settings else "amd")
    for name in (*own, *variables):
        yield compilers.shell_words(os.environ.get(name, ""))
    for path in programs:
        yield inputs.script_arguments(script_text(path))


def _device_libraries(told: Transcript) -> list[str]:
    """nvcc names only their folder. clang's are among its arguments."""
    folder = told.settings.get("NVVMIR_LIBRARY_DIR")
    return sorted(glob.glob(os.path.join(glob.escape(folder), "*.bc"))) if folder else []


def _toolchain(compiler: str, told: Transcript) -> tuple[list[str], list[str], list[str]]:
    """The programs behind a compile, the commands that led to them, and the variables that wrappers read."""
    programs, commands, variables = [compiler], list[str](), list[str]()
    for step in told.steps:
        name = re.sub(r"\$(\w+)", lambda match: told.settings.get(match[1], match[0]), step[0])
        if path := shutil.which(name, path=told.settings.get("PATH")):
            programs.append(path)
            commands += [name] if os.sep not in name and shutil.which(name) in (path, None) else []
    if here := told.settings.get("_HERE_"):
        programs += filter(os.path.isfile, (os.path.join(here, name) for name in ("nvcc", "nvcc.profile")))

    pending, programs = list(dict.fromkeys(programs)), []
    while pending:
        if (path := pending.pop(0)) in programs:
            continue
        programs.append(path)
        text = _REDIRECTION.sub(" ", script_text(path))
        variables += set(_VARIABLE.findall(text)) - _SHELL_OWN
        for word in _program_names(text):
            if found := shutil.which(word):
                pending.append(found)
                commands += [] if os.path.isabs(word) else [word]
        if "clang" in os.path.basename(path):
            # In a distribution's build, the compiler proper is in these.
            libraries = os.path.join(glob.escape(os.path.dirname(os.path.realpath(path))), os.pardir, "lib")
            for pattern in ("libLLVM*.so*", "libclang-cpp*.so*"):
                programs += filter(os.path.isfile, sorted(glob.glob(os.path.join(libraries, pattern))))
    return list(dict.fromkeys(programs)), sorted(set(commands)), sorted(set(variables))


def _program_names(script: str) -> Iterator[str]:
    """The words of a script that could be a compiler or another wrapper: paths, and names like a compiler's."""
    quoted = re.findall(r"""["'](/[^"'\n]+)["']""", script)
    for word in dict.fromkeys([*quoted, *re.findall(r"[\w./+@-]+", script)]):
        if word.startswith("/") or re.search(r"clang|cc|\+\+", word):
            yield word


def _installations(told: Transcript, words: Sequence[str]) -> list[str]:
    """Globs for where a new GCC or ROCm would be preferred. `words` are the arguments of the compiler and its steps.

    There is no specification: these are the paths that clang's driver tries. One too many costs a needless compile.
    """
    found: set[str] = set()
    # nvcc looks for gcc on a PATH of its own, which starts with its own folders.
    if path := told.settings.get("PATH"):
        names = [glob.escape(step[0]) for step in told.steps if os.sep not in step[0]]
        found.update(_under(path.split(os.pathsep), names))
    if told.homes:
        systems = _values(words, "-isysroot", "--sysroot") or [os.sep]
        prefixes = [*systems, *(os.path.join(each, "usr") for each in systems), *map(os.path.dirname, told.homes)]
        found.update(_under(systems, _IN_SYSTEM))
        found.update(_under([*prefixes, *_values(words, "--gcc-toolchain", "-gcc-toolchain")], _IN_GCC))
    found.update(_under(told.rocm, _IN_ROCM))
    # After /opt/rocm, clang tries the /opt/rocm-VERSION with the highest number.
    found.update(f"{glob.escape(root)}-*" for root in told.rocm if root.endswith("/opt/rocm"))
    return sorted(found)


def _under(folders: Sequence[str], tails: Sequence[str]) -> Iterator[str]:
    return (os.path.join(glob.escape(folder), tail) for folder in folders for tail in tails)


def _values(words: Sequence[str], *flags: str) -> list[str]:
    pairs = zip(words, [*words[1:], ""], strict=True)
    return [word.partition("=")[2] or after for word, after in pairs if word.partition("=")[0] in flags]
