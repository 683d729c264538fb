"""What a package's Python code can be seen to import and load. Parsing it would take seconds, so it is matched."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import cast

from gpubin.inventory import linkage
from gpubin.inventory.memory import facts
from gpubin.io.span import escaped
from gpubin.loading.host import HostFile, PythonCode
from gpubin.loading.linking import known
from gpubin.loading.linking.files import Files
from gpubin.packages.package import Package
from gpubin.packages.pip import PIP

NEVER_LOADED = re.compile(r"/(?:stubs|tests?|testing|examples?|samples?)/")
"""In a path below a package's top folder. A toolkit's stubs serve only the linker."""
_IMPORT = re.compile(r"(?m)^([ \t]*)(?:from +([\w.]+) +import\b|import\b) *(\([^)]*\)|[^\n#;]*)")
_NAMES_A_LIBRARY = re.compile(r"""\w\.(?:so(?:\.\d+)*|dll)["']""")
_COMPOSES_NAMES = re.compile(r"""glob|listdir|iterdir|scandir|walk\(|add_dll_directory|(?:[}"']|%s)\.(?:so|dll)\b""")
_SEARCHES_WHEELS = re.compile(
    r"""pathfinder|rocm_sdk|(?:import|from) nvidia|["'/]nvidia(?:["']|/(?:\*|\{|\w+/(?:lib|bin)))"""
)
_STATEMENT_START = re.compile(r"\n(?=[^\s)\]}#])")
_DEEPEST_MODULE = 16


def _dotted(inner: str) -> str:
    """`a.b` for `a/b.py`, `a/b/__init__.py` and `a/b.cpython-311-x86_64-linux-gnu.so`."""
    folder, _, name = inner.rpartition("/")
    return f"{folder}/{name.partition('.')[0]}".removesuffix("/__init__").strip("/").replace("/", ".")


def _sources(package: Package) -> Iterator[tuple[str, str]]:
    """Each Python file's module and path."""
    for listed in package.paths or ():
        inner = listed.rpartition("-packages/")[2]
        is_in_site = not inner.startswith("..") and (package.manager is PIP or inner != listed)
        if is_in_site and inner.endswith(".py") and not NEVER_LOADED.search(inner):
            yield _dotted(inner), package.path(listed)


def read(files: Files, package: Package, own: Collection[HostFile], asked: Collection[str]) -> PythonCode:
    """`asked` has the names of the libraries that anything in the environment needs."""
    sources = dict(_sources(package))
    home = files.inputs.get(package.record)
    if home is None or home.root.facts is None:
        return _read(files, package, sources, own, asked)[0]
    stamps = [(module, path, files.stamp(path)) for module, path in sources.items()]
    about = stamps, [(file.path, file.is_module) for file in own], sorted(asked), package.name, package.base
    if (code := facts.recall(home, "python", about)) is None:
        code, is_whole = _read(files, package, sources, own, asked)
        if is_whole and all(stamp for *_, stamp in stamps):
            facts.keep(home, "python", code, about)
    return cast(PythonCode, code)


def _read(
    files: Files, package: Package, sources: Mapping[str, str], own: Collection[HostFile], asked: Collection[str]
) -> tuple[PythonCode, bool]:
    """Also whether every file that is there could be read."""
    compiled = {
        _dotted(file.path.removeprefix(package.base).rpartition("-packages/")[2]): file
        for file in own
        if file.is_module
    }
    # Packages of libraries have at most empty files, to make their folders known to Python.
    written = (module for module, path in sources.items() if (files.status(path) or (0, 0))[1])
    tops = dict.fromkeys(module.partition(".")[0] for module in (*written, *compiled))
    if not tops:
        return PythonCode(), True
    top = next(
        (top for top in tops if package.name.lower().replace("-", "_").startswith(top.lower())), next(iter(tops))
    )
    texts, loaders, is_whole = dict[str, str](), dict[str, str](), True
    for module, path in sources.items():
        is_whole &= (data := files.read(path)) is not None or not files.status(path)
        texts[module] = (lines := linkage.telling_lines(data or b"")).decode("latin-1")
        loaders |= {module: texts[module]} if linkage.loads_libraries(lines) else {}
    sure, likely = _imported(top, sources, texts)
    names = sorted({*asked, *(file.name for file in own)})
    mentions = {module: _named_in(code, names) for module, code in loaders.items()}
    at_once = [module for module in loaders if module in likely and _loads_at_once(loaders[module])]
    on_import = [file.name for module, file in compiled.items() if module in likely]
    on_import += (name for module in at_once for name in mentions[module])
    on_import += (file.name for file in own if not all(_is_literal(loaders[module]) for module in at_once))
    code = PythonCode(
        module=escaped(top),
        imports=tuple(sorted({module.partition(".")[0] for module in sure} - {*tops, ""})),
        needs_modules=tuple(file.path for module, file in compiled.items() if module in sure),
        on_import=tuple(dict.fromkeys(on_import)),
        mentions=tuple(sorted({name for named in mentions.values() for name in named})),
        has_loader=bool(loaders),
        composes_names=not all(map(_is_literal, loaders.values())),
        searches_wheels=any(map(_SEARCHES_WHEELS.search, loaders.values())),
    )
    return code, is_whole


def _imported(top: str, sources: Mapping[str, str], texts: Mapping[str, str]) -> tuple[set[str], set[str]]:
    """The modules that the package's import always imports. The second set adds those that these may import."""
    sure, likely, pending = {top}, {top}, [top]
    while pending:
        if (module := pending.pop()) not in sources:
            continue
        home = module.split(".") if sources[module].endswith("/__init__.py") else module.split(".")[:-1]
        for indent, origin, names in _IMPORT.findall(texts[module]):
            level = len(origin) - len(origin.lstrip("."))
            start = [*home[: len(home) + 1 - level] * bool(level), *filter(None, origin.split("."))]
            for name in re.findall(r"(?:^|[,(])\s*([\w.*]+)", names):
                steps = [*start, *name.split(".")]
                found = {".".join(steps[:count]) for count in range(1, min(len(steps), _DEEPEST_MODULE) + 1)}
                likely |= found
                if not indent:
                    pending += found - sure
                    sure |= found
    return sure, likely


def _is_literal(code: str) -> bool:
    """Whether it spells out the libraries that it loads."""
    return bool(_NAMES_A_LIBRARY.search(code)) and not _COMPOSES_NAMES.search(code)


def _named_in(code: str, names: list[str]) -> list[str]:
    code = code.lower()
    if _is_literal(code):
        found = [name for name in names if re.sub(r"(?<=\.so)\..*", "", name.lower()) in code]
    else:
        words = {word.removeprefix("lib").removesuffix("64") for word in re.findall(r"[a-z0-9]\w+", code)}
        found = [name for name in names if known.stem_of(name) in words]
    return [name for name in found if known.role_of(name) != "system"]


def _loads_at_once(code: str) -> bool:
    """Whether a statement outside any function loads a library, or calls a function that does."""
    blocks = [block for block in _STATEMENT_START.split(code) if not block.startswith(("class ", "import ", "from "))]
    functions = {found[1]: block for block in blocks if (found := re.match(r"def (\w+)", block))}
    pending = [block for block in blocks if not block.startswith("def ")]
    while pending:
        if linkage.loads_libraries((block := pending.pop()).encode("latin-1")):
            return True
        pending += (functions.pop(name) for name in set(re.findall(r"(\w+)\(", block)) if name in functions)
    return False
