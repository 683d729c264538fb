"""What a compile reads that its compiler does not list: where it looked for headers, and files that arguments name.

A compiler lists the headers that it read, but not where it looked first. That is worked out here from its search path
and the text of those headers. A place too many costs a needless compile; one too few would give a stale result.

The steps that a compiler reports hold every argument in its final form, so any word there that names a file counts.
No compiler reports the options files that it expanded on the way, so those are followed here.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpubin.io.output import absolute, read_bytes
from gpubin.parallel.program import run_program
from gpubin.toolchain import compilers
from gpubin.toolchain.compilers import Transcript

_COMMENT_OR_STRING = re.compile(r"""(?s)//[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])')""")
_INCLUDE = re.compile(r'#[ \t]*(?:include_next|include|import|embed)\b[ \t]*(?:"([^"\n]+)"|(<))?')
_UNSTEADY = re.compile(r"__(?:DATE|TIME|TIMESTAMP)__\b|__has_embed\s*\(")
_CONDITION = re.compile(r"(?m)^[ \t]*#[ \t]*(?:if|elif|define[ \t]+(\w+)(?:\(([^)]*)\))?)(.*)")
_CALL = re.compile(r'\b(\w+)\s*\(\s*(?=(?:"([^"]+)"|<([^>]+)>|(\w+)))')
_ACTION = re.compile(r"-emit-(?:obj|llvm|llvm-bc)|-S|-E")
_STATEMENT = re.compile(r"\b(?:asm|__asm|__asm__)\b[\w\s]*\(\s*")
_STRING = re.compile(r'(?s)(?:"((?:\\.|[^"\\])*)"|R"([^(]*)\((.*?)\)\2")\s*')
_ESCAPE = re.compile(r"\\(.)")
# The assembler's own macros can put the name of a directive together.
_DIRECTIVE = re.compile(r"(?i)\.(?:include|incbin|macro|irpc?)\b")


class UncacheableError(Exception):
    """The result of a compile depends on something that cannot be checked later. The message says what."""


class Call(NamedTuple):
    """`NAME(ARGUMENT` in a condition or a definition, which may turn out to be a test for a header."""

    name: str
    header: str | None
    """None when the argument is itself a macro."""
    forwarded_by: str | None
    """The macro being defined, if the argument is one of its parameters."""


class Directives(NamedTuple):
    """What one file asks of the preprocessor."""

    quoted: set[str]
    computed: bool
    """Whether it includes a file that a macro names."""
    calls: set[Call]
    unsteady: str | None


def read_input(path: str, size: int = -1) -> bytes:
    try:
        return read_bytes(path, size)
    except OSError:
        raise UncacheableError(f"{path} cannot be read") from None


def directives_in(text: str) -> Directives:
    text = _COMMENT_OR_STRING.sub(lambda match: match[1] or " ", re.sub(r"\\\r?\n", "", text))
    includes = _INCLUDE.findall(text)
    calls = set()
    for macro, parameters, body in _CONDITION.findall(text):
        for name, quoted, angled, word in _CALL.findall(body):
            forwarded = word and word in re.findall(r"\w+", parameters.replace("...", "__VA_ARGS__"))
            calls.add(Call(name, quoted or angled or None, macro if forwarded else None))
    unsteady = _UNSTEADY.search(text)
    quoted_names = {name for name, _ in includes if name}
    return Directives(quoted_names, ("", "") in includes, calls, unsteady[0].rstrip("( ") if unsteady else None)


def places(read: Sequence[str], directives: Mapping[str, Directives], told: Transcript) -> set[str]:
    """Every path whose coming or going would change the compile. `directives` also covers the command line, as `""`."""
    for path, asked in directives.items():
        if asked.unsteady:
            raise UncacheableError(f"{path or 'a flag'} uses {asked.unsteady}")
    # Compilers spell one file in several ways, such as /usr/lib/gcc/../../include and /usr/include.
    known = set(map(absolute, read))
    folders = [(folder, os.path.realpath(folder)) for folder in told.search]
    roots = {os.path.join(root, "") for pair in folders for root in pair}
    names = {path[len(root) :] for path in {*read, *known} for root in roots if path.startswith(root)}

    def searched(name: str) -> list[str]:
        # Up to the last match rather than the first, for #include_next.
        hits = [index for index, (_, real) in enumerate(folders) if _is_among(os.path.join(real, name), known)]
        return [os.path.join(folder, name) for folder in (*told.search[: hits[-1] + 1], *told.unplaced)] if hits else []

    found = {path for name in names for path in searched(name)}
    for path, asked in directives.items():
        for name in asked.quoted | (names if asked.computed else set()):
            beside = os.path.join(os.path.dirname(path), name)
            if os.path.isfile(beside):
                found.add(beside)
            # A name that matches nothing read was in a branch that the preprocessor skipped.
            elif further := searched(name):
                found.update([beside, *further])
    # A test written in one file's macro looks beside the file that expands it.
    for path, name in _tested(directives):
        homes = {os.path.dirname(each) for each in (path, *read[:1])}
        found.update(os.path.join(folder, name) for folder in (*homes, *told.search, *told.unplaced))
    return found


def _is_among(path: str, known: set[str]) -> bool:
    return path in known or (os.path.isfile(path) and (absolute(path) in known or os.path.realpath(path) in known))


def _tested(directives: Mapping[str, Directives]) -> Iterator[tuple[str, str]]:
    """Each file and a header that it asks about, through `__has_include` or a macro around it."""
    calls = [(path, call) for path, asked in directives.items() for call in asked.calls]
    testers, more = set[str](), {"__has_include", "__has_include_next"}
    while more:
        testers |= more
        more = {call.forwarded_by for _, call in calls if call.forwarded_by and call.name in more} - testers
    for path, call in calls:
        if call.name in testers and call.header:
            yield path, call.header
        elif call.name in testers and not call.forwarded_by:
            raise UncacheableError(f"{path or 'a flag'} gives {call.name} a macro, not a file name")


def check_assembler_reads_nothing(steps: Sequence[Sequence[str]], scratch: str) -> None:
    """clang's assembler reports no file that it reads, and ptxas has no way to read one.

    So look at the `asm` statements, after preprocessing, since macros can build them from any pieces.
    """
    compiles = [step for step in steps if "-cc1" in step and step[-3:-1] == ["-x", "hip"]]
    if not compiles:
        raise UncacheableError("the compiler did not say how it preprocessed the source")
    for step in compiles:
        text = _preprocessed(step, scratch)
        for statement in _STATEMENT.finditer(text):
            if found := _DIRECTIVE.search(_assembly(text, statement.end())):
                raise UncacheableError(f"an asm statement uses {found[0]}")


def _preprocessed(step: Sequence[str], scratch: str) -> str:
    """The compile's own step has every argument that the driver and any wrapper gave it."""
    command = [*(word for word in step if not _ACTION.fullmatch(word)), "-E", "-P", "-o", "-"]
    with contextlib.suppress(OSError):
        status, text, _ = run_program(command, env=compilers.environment(scratch))
        if not status:
            return text
    raise UncacheableError(f"{step[0]} cannot preprocess the source by itself")


def _assembly(text: str, position: int) -> str:
    """The strings that start here, joined."""
    pieces = []
    while string := _STRING.match(text, position):
        pieces.append(string[3] or _ESCAPE.sub(_unescaped, string[1] or ""))
        position = string.end()
    if not text.startswith((":", ")"), position):
        raise UncacheableError("the text of an asm statement is computed")
    return "".join(pieces)


def _unescaped(escape: re.Match[str]) -> str:
    if escape[1] not in "abfnrtv\\\"'?":
        raise UncacheableError(f"an asm statement spells a character with {escape[0]}")
    return " "


# What follows these is no input, though a file in the working folder may have that name.
_LABELS = ("-main-file-name", "--orig_src_file_name", "-MT", "-x", "-o", "-D", "-U", "-flavor", "-mrelocation-model")
_OPTIONS_FILE = re.compile(r"(?:\w+=)?(?:-optf|--options-file)(?:=(.*))?")
_LINKER = re.compile(r"(?:ld\.)?lld(?:-\d+)?|ld|nvlink")
_LINKER_SEARCH = re.compile(r"-[lL].*|--library(?:-path)?(?:=.*)?")
# A thin archive, a linker script, a gcc specs file and an overlay of the file system.
_LEADS_ON = re.compile(rb"\A!<thin>|\bINCLUDE\s|\b(?:INPUT|GROUP|STARTUP)\s*\(|(?m:^%include)|external-contents")


class Named(NamedTuple):
    files: list[str]
    places: list[str]
    """Where else an options file may be looked for, and the relative names by which nested ones were found."""
    words: list[str]
    """Every argument, including those in options files."""


def named_files(command: Sequence[str], told: Transcript, hidden: Sequence[Sequence[str]]) -> Named:
    """`hidden` holds the arguments that reach the compiler by other ways: through variables and wrappers."""
    for step in told.steps:
        _check_step(step, through_shell=bool(told.settings))
    lines = [command[1:], *(step[1:] for step in told.steps)]
    options: dict[str, None] = {}
    places: list[str] = []
    pending = [(path, "") for path in told.configs]
    pending += [(name, "") for line in (*lines, *hidden) for name in _options_files(line)]
    while pending:
        name, folder = pending.pop()
        # A name is relative to the working folder for some programs, and to the file that holds it for others.
        candidates = dict.fromkeys([name, os.path.join(folder, name)])
        found = list(filter(os.path.isfile, candidates))
        if not found:
            raise UncacheableError(f"the options file {name} cannot be found")
        places += [path for path in candidates if path not in found]
        for path in found:
            # A file that names itself as ./NAME would otherwise gain a new spelling on each turn.
            path = absolute(path) if folder else path
            if path not in options:
                options[path] = None
                lines.append(line := _words_in(path))
                pending += [(inner, os.path.dirname(path) or os.curdir) for inner in _options_files(line, nested=True)]
        places += [name] if name in found and not os.path.isabs(name) else []
    files = dict.fromkeys(path for line in lines for path in _paths(line) if os.path.isfile(path))
    words = [word for line in (*lines, *hidden) for word in line]
    return Named([*options, *(path for path in files if path not in options)], places, words)


def check_self_contained(path: str) -> None:
    """Refuse a file that sends its reader on to files that nothing lists."""
    data = read_input(path, 1 << 20)
    if (b"\0" not in data or data.startswith(b"!<thin>")) and _LEADS_ON.search(data):
        raise UncacheableError(f"{path} names further files")


def script_arguments(text: str) -> list[str]:
    """The words of a wrapper, including those that it keeps in a quoted list. `text` starts with its interpreter."""
    found = []
    for word in compilers.shell_words(text.replace("\\\n", " ")):
        found += [word] if os.path.isfile(word.removeprefix("@")) else word.split()
    if re.search(r"sh\b", text.partition("\n")[0]):
        return found
    # In Perl and Python, @ also starts an array or a decorator.
    return [word for word in found if not word.startswith("@") or os.path.isfile(word[1:])]


def _check_step(step: Sequence[str], *, through_shell: bool) -> None:
    linker = _LINKER.fullmatch(os.path.basename(step[0]))
    for word in step[1:]:
        if linker and _LINKER_SEARCH.fullmatch(word):
            raise UncacheableError(f"the linker searches for files, since it is given {word}")
        if through_shell and re.search(r"`|\$[\w({]", word):
            raise UncacheableError(f"nvcc lets a shell expand {word}")


def _options_files(line: Sequence[str], *, nested: bool = False) -> Iterator[str]:
    for before, word, after in zip(["", *line], line, [*line[1:], ""], strict=False):
        if word.startswith("@") and before not in _LABELS:
            yield word[1:]
        # What is passed on to another program shows again, whole, in that program's step.
        elif (match := _OPTIONS_FILE.fullmatch(word)) and not before.startswith("-X"):
            yield from filter(None, (name.strip('"') for name in (match[1] or after).split(",")))
        elif nested and word.partition("=")[0] == "--config":
            name = word.partition("=")[2] or after
            if not os.path.dirname(name):
                raise UncacheableError(f"clang searches for the configuration file {name}")
            yield name


def _paths(line: Sequence[str]) -> Iterator[str]:
    """Each part of an argument that could be a file's name."""
    for before, word in zip(["", *line], line, strict=False):
        if before in _LABELS or word.startswith("-D"):
            continue
        yield from (word, word.removeprefix("-T"), *word.split(",")[1:])
        while "=" in word:
            word = word.partition("=")[2]
            yield from (word, *word.split(","))


def _words_in(path: str) -> list[str]:
    text = re.sub(r"(?m)^\s*#.*|\\\r?\n", "", read_input(path).decode("utf-8-sig", "surrogateescape"))
    if "\0" in text:
        raise UncacheableError(f"the options file {path} is not plain text")
    folder = os.path.dirname(os.path.abspath(path))
    return [word.replace("<CFGDIR>", folder + os.sep) for word in compilers.shell_words(text)]
