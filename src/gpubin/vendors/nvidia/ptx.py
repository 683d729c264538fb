"""PTX, NVIDIA's assembly text. Only declarations are parsed; instructions are skipped with byte searches.

Specification: https://docs.nvidia.com/cuda/parallel-thread-execution/
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from gpubin.io.limits import Meter
from gpubin.io.span import Span, align_up, text
from gpubin.model import Contents, Detail, Kernel, Param, VirtualRegisters
from gpubin.vendors.entry import code_hash
from gpubin.vendors.nvidia.ptxtext import LEFTOVER, as_utf8, target_in

_NAME = rb"[A-Za-z_$%\x80-\xff][\w$\x80-\xff]*+"
_NUMBER = rb"(?:0[xX][0-9a-fA-F]{1,15}|\d{1,18})"
_NUMBERS = re.compile(_NUMBER)
_VERSION = re.compile(rb"\.version\s+(\d{1,3}\.\d{1,3})")
_TARGET_LINE = re.compile(rb"\.target\s+([\w\s,]{1,200})")
_LINE_COMMENT = re.compile(rb"//[^\r\n]+")
_COMMENT_OR_STRING = re.compile(rb'(?s)//[^\r\n]*|/\*.*?\*/|(/\*).*|"[^"\n]*"')
_FUNCTION = re.compile(rb"\.(entry|func)(?![\w$])")
_UP_TO_PARAMS = re.compile(
    rb"\s*+(?:\.attribute\s*+\((?>(?:[^()]++|\([^()]*+\))*)\)\s*+)?(?:\([^()]*+\)\s*+)?(" + _NAME + rb")\s*+"
)
_AFTER_PARAMS = re.compile(rb"((?>(?:\.pragma[^;{]{0,200}+;|[^{};.]++|\.)*))([{;])")
_DECLARATION = re.compile(rb"((?>(?:\s*+\.\w++(?:::\w++)?(?:\s++" + _NUMBER + rb")?)+))\s*+([^;]*+)")
_DECLARATOR = re.compile(rb"(" + _NAME + rb")\s*+(?:<\s*+(" + _NUMBER + rb")\s*+>)?((?:\s*+\[[^\[\]]*+\]){0,8})")
# Of constant expressions, only a product can be taken from its numbers alone.
_PLAIN_BOUNDS = re.compile(rb"[\[\]\s*\dxXa-fA-FU]{0,200}")
_QUALIFIER = re.compile(rb"\.(\w++)(?:\s++(" + _NUMBER + rb"))?")
# These two scan whole bodies. They lead with a letter that is rarer than the dot, and look back for the rest.
_REGISTERS = re.compile(rb"g(?<=\.reg)(?![\w$])([^;]*+)")
# The second look-behind keeps instructions such as `ld.shared` out.
_SHARED = re.compile(rb"hared(?<=\.shared)(?<![^\s;{}]\.shared)(?![\w$])(?:::\w++)?([^;]*+)")
_VARIABLE = re.compile(rb"\.(?:global|const)(?![\w$])(?![^;=]{0,80}(?:" + LEFTOVER + rb"))")
_TUNING = re.compile(rb"\.(maxntid|reqntid|reqnctapercluster|maxclusterrank)\s++([\w\s,]+)")
_PARAMS_OR_STRING = re.compile(rb'\([^()]*+\)|"[^"\n]*+"')
_TYPE = re.compile(rb"(?:[bsuf]|bf|tf)(8|16|32|64|128)(x2)?")
_OPEN_DECLARATION = re.compile(rb"(?m)^[ \t]*+\.(?:visible|extern|weak|global|const|shared)\b[^({\n]*+\Z")
_HANDLES = (b"texref", b"samplerref", b"surfref")

_WORDS_ONLY = re.sub(rb"[^\w$%\x80-\xff]", b" ", bytes(range(256)))
_SET_BIT = re.compile("1")
# What placing one variable is charged, in bytes of reading.
_PLACING = 4


class _Variable(NamedTuple):
    name: bytes
    type: str
    size: int
    alignment: int
    repeats: int
    """The N of a register range such as `%r<N>`."""


class _Function(NamedTuple):
    name: bytes
    is_kernel: bool
    params: bytes
    tuning: bytes
    params_start: int
    start: int
    end: int


class Body(NamedTuple):
    name: bytes
    start: int
    end: int
    own: Sequence[_Variable]
    """The shared variables that it declares."""


def _number(digits: bytes) -> int:
    return int(digits, 16 if digits[:2] in (b"0x", b"0X") else 10)


@lru_cache(maxsize=256)
def _element(qualifiers: bytes) -> tuple[str, int, int]:
    """The type's name, size and alignment that qualifiers such as `.align 8 .v2 .f32` give. The size is 0 for none."""
    width = alignment = 0
    lanes, type_name, pointer = 1, "", False
    for word, value in _QUALIFIER.findall(qualifiers):
        if word == b"ptr":
            pointer = True
        elif word == b"align" and value and not pointer:
            # After `.ptr`, the alignment describes what is pointed at.
            alignment = _number(value)
        elif word in (b"v2", b"v4", b"v8"):
            lanes = int(word[1:])
        elif sized := _TYPE.fullmatch(word):
            width, type_name = int(sized[1]) // 8 * (2 if sized[2] else 1), word.decode()
        elif word == b"pred" or word in _HANDLES:
            width, type_name = 1 if word == b"pred" else 8, word.decode()
    return (f"v{lanes}." if lanes > 1 else "") + type_name, width * lanes, alignment or width * lanes


def _variables(declaration: bytes, span: Span) -> list[_Variable]:
    """The variables of one declaration, such as `.align 8 .b8 a[16], b[4]`."""
    match = _DECLARATION.match(declaration)
    element, width, alignment = _element(match[1][:400] if match else b"")
    found = []
    for name, repeats, bounds in _DECLARATOR.findall(match[2]) if match and width else ():
        shown, size, count = element, width, _number(repeats) if repeats else 1
        if bounds and _PLAIN_BOUNDS.fullmatch(bounds):
            lengths = [_number(length) for length in _NUMBERS.findall(bounds)]
            size = 0 if len(lengths) < bounds.count(b"[") else width * math.prod(lengths)
            shown += "".join([f"[{length}]" for length in lengths])
        elif bounds:
            break
        if (size | alignment | count) >> 40:
            break
        found.append(_Variable(name, shown, size, alignment, count))
    else:
        if found:
            return found
    raise span.damage(f"PTX has a declaration that cannot be read: {text(b' '.join(declaration[:80].split()))!r}")


def without_comments(source: bytes) -> bytes:
    # Each test is many times quicker than the one after it, and compilers write no block comments.
    if b"/" not in source:
        return source
    if b"*" in source and b"/*" in source:
        # A comment that never ends leaves its opening mark as the last thing in the text.
        return _COMMENT_OR_STRING.sub(rb" \1", source)
    return _LINE_COMMENT.sub(b"", source)


def _signature(source: bytes, position: int) -> tuple[re.Match[bytes], bytes, re.Match[bytes]] | None:
    """What comes before a function's parameters, those, and what follows them."""
    if not (head := _UP_TO_PARAMS.match(source, position)):
        return None
    # Each parameter repeats its function's name, and `find` crosses those megabytes many times faster than a pattern.
    if source.startswith(b"(", opening := head.end()):
        next_opening = source.find(b"(", opening + 1)
        closing = source.find(b")", opening, next_opening if next_opening >= 0 else None)
        if closing >= 0 and (tail := _AFTER_PARAMS.match(source, closing + 1)):
            return head, source[opening + 1 : closing], tail
    return (head, b"", tail) if (tail := _AFTER_PARAMS.match(source, opening)) else None


def _functions(source: bytes, span: Span) -> Iterator[_Function]:
    position, find = 0, source.find
    while keyword := _FUNCTION.search(source, position):
        line = max(source.rfind(b"\n", position, keyword.start()), position)
        if source.count(b'"', line, keyword.start()) % 2:
            # It is in a string, such as the name of a source file.
            position = max(find(b'"', keyword.end()) + 1, keyword.end())
            continue
        signature = _signature(source, keyword.end())
        if signature is None:
            raise span.damage(f"PTX has an unfinished .{keyword[1].decode()} declaration")
        head, params, tail = signature
        position = start = tail.end()
        if tail[2] == b";":
            continue
        # The body ends at the first closing brace that comes before the opening one that it would pair with.
        opening, closing = find(b"{", start), find(b"}", start)
        while 0 <= opening < closing:
            opening, closing = find(b"{", opening + 1), find(b"}", closing + 1)
        if closing < 0:
            raise span.damage(f"PTX ends inside the function {text(head[1][:200])}")
        position = closing + 1
        yield _Function(head[1], keyword[1] == b"entry", params, tail[1], head.end() + 1, start, position)


def entry_names(data: bytes) -> set[str]:
    """The kernels that a module defines, with no demands on the rest of it."""
    source = without_comments(as_utf8(data))
    found = re.findall(rb"\.entry(?![\w$])\s*+(" + _NAME + rb")\s*+(?>(?:\([^()]*+\))?)\s*+(?!;)", source)
    return set(map(text, found))


def kernel_text(span: Span, name: str) -> str:
    """A kernel's declaration and body, without comments."""
    source = without_comments(as_utf8(span.read()))
    for function in _functions(source, span):
        if function.is_kernel and text(function.name) == name:
            return text(source[source.rfind(b".entry", 0, function.start) : function.end])
    raise span.damage(f"PTX does not define {name}")


def _params(function: _Function, span: Span, known: dict[bytes, list[_Variable]]) -> tuple[Param, ...]:
    params, offset = [], 0
    # Compilers name parameters after their function. Without that prefix most declarations have been seen before.
    prefix = function.name + b"_param_"
    for declaration in function.params.split(b",") if function.params.strip() else ():
        short = declaration.replace(prefix, b"$_param_")
        if short not in known:
            known[short] = _variables(short, span)
        variable = known[short][0]
        offset = align_up(offset, variable.alignment)
        name = variable.name if short == declaration else variable.name.replace(b"$_param_", prefix, 1)
        params.append(Param(offset, variable.size, False, text(name), variable.type))
        offset += variable.size
    return tuple(params)


def _shared_in(source: bytes, start: int, end: int, span: Span) -> list[_Variable]:
    return [variable for found in _SHARED.findall(source, start, end) for variable in _variables(found, span)]


def _outside(source: bytes, functions: Iterable[_Function]) -> bytes:
    """The module's own declarations.

    A pointer parameter names a state space, as in `.ptr .shared`, and declares nothing in it.
    """
    pieces, position = [], 0
    for function in functions:
        if b".ptr" in function.params and b'"' not in function.params:
            # These can be most of the text, and the pattern below would be slow to remove them.
            pieces += [source[position : function.params_start], b".ptr"]
            position = function.params_start + len(function.params)
        pieces += [source[position : function.start], b";"]
        position = function.end
    outside = b"".join([*pieces, source[position:]])
    return _PARAMS_OR_STRING.sub(b" ", outside) if b".ptr" in outside or b'"' in outside else outside


def _triple(numbers: list[int] | None) -> tuple[int, int, int] | None:
    if not numbers:
        return None
    x, y, z = [*numbers, 1, 1][:3]
    return x, y, z


def read(span: Span, detail: Detail, meter: Meter) -> Contents:
    # Leaving the terminator out of the first copy saves a second one. In UTF-16 a final NUL is half a character.
    tail = b"" if span.peek(1) == b"\xff" else span.peek(16, max(span.size - 16, 0))
    source = without_comments(as_utf8(span.read(0, span.size - len(tail) + len(tail.rstrip(b"\0")))))
    if source.endswith(b"/*"):
        raise span.damage("PTX ends inside a comment")
    if _OPEN_DECLARATION.search(source, max(source.rfind(b";"), source.rfind(b"}")) + 1):
        raise span.damage("PTX ends inside a declaration")
    functions = list(_functions(source, span))
    outside = _outside(source, functions)
    version, target = _VERSION.search(outside), _TARGET_LINE.search(outside)
    if not (version or functions):
        raise span.damage("not PTX: there is no .version line and no function")
    bodies = {f.start: Body(f.name, f.start, f.end, _shared_in(source, f.start, f.end, span)) for f in functions}
    module = _shared_in(re.sub(rb"\.extern\s[^;]*+", b"", outside), 0, len(outside), span)
    shared = SharedMemory(source, module, (bodies[each.start] for each in functions if not each.is_kernel), meter)

    wanted, kernels = [function for function in functions if function.is_kernel or detail.functions], []
    known: dict[bytes, list[_Variable]] = {}
    param_bytes: dict[bytes, int] = {}
    for function in wanted:
        # Instantiations of a template mostly have the same parameter list, apart from their own name in it.
        shape = function.params.replace(function.name + b"_param_", b"$_param_")
        params = None
        if detail.params or shape not in param_bytes:
            params = _params(function, span, known)
            param_bytes[shape] = params[-1].offset + params[-1].size if params else 0
        registers: dict[str, int] = {}
        for declaration, times in Counter(_REGISTERS.findall(source, function.start, function.end)).items():
            if declaration not in known:
                known[declaration] = _variables(declaration, span)
            for variable in known[declaration]:
                registers[variable.type] = registers.get(variable.type, 0) + times * variable.repeats
        tuning = {
            word: [min(_number(number), 1 << 20) for number in _NUMBERS.findall(numbers)[:3]]
            for word, numbers in _TUNING.findall(function.tuning)
        }
        shared_bytes = shared.size(bodies[function.start]) if detail.resources else None
        digest = _body_hash(source, function) if detail.code_hash else None
        kernels.append(
            Kernel(
                name=text(function.name),
                is_kernel=function.is_kernel,
                shared_bytes=shared_bytes,
                static_shared_bytes=shared_bytes,
                param_bytes=param_bytes[shape],
                max_threads=math.prod(tuning[b"maxntid"]) if tuning.get(b"maxntid") else None,
                required_threads=_triple(tuning.get(b"reqntid")),
                cluster_size=_triple(tuning.get(b"reqnctapercluster")),
                max_cluster_blocks=next(iter(tuning.get(b"maxclusterrank", ())), None),
                wavefront_size=32,
                virtual_registers=tuple(VirtualRegisters(*item) for item in registers.items()),
                params=params if detail.params else None,
                code_hash=digest,
                masked_hash=digest,
            )
        )
    has_data = _VARIABLE.search(outside) is not None
    contents = Contents(target_in(target[1]) if target else None, kernels, has_data, version and version[1].decode())
    contents.text_bytes = [len(f.params) + f.end - f.start for f in wanted]
    return contents


def _body_hash(source: bytes, function: _Function) -> str:
    body = source[function.start : function.end].replace(function.name, b"")
    # Labels and locals carry the function's position in its module, and private names a hash of the build.
    for incidental in (rb"(BB)\d+", rb"(__local_depot)\d+"):
        body = re.sub(incidental, rb"\1", body)
    if any(mark in body for mark in (b"_GLOBAL__N_", b"_INTERNAL_", b"__nv_static_")):
        body = re.sub(rb"\d{0,3}(_GLOBAL__N_|_INTERNAL_|__nv_static_)\w+", rb"\1", body)
    return code_hash(body.translate(None, b" \t\r\n"))


class SharedMemory:
    """The static shared memory of functions: their own variables, and those of the module and callees that they name.

    What a function reaches is worked out once, however many call it. Sets of variables are the bits of an integer.
    """

    def __init__(self, source: bytes, module: Iterable[_Variable], callees: Iterable[Body], meter: Meter) -> None:
        self._source, self._meter = source, meter
        # A variable of the module is like a function that has one variable and calls nothing.
        self._bodies = {variable.name: Body(variable.name, 0, 0, [variable]) for variable in module}
        self._bodies |= {body.name: body for body in callees if body.name not in self._bodies}
        self._owners = [body for body in self._bodies.values() if body.own]
        self._bits = {body.name: bit for bit, body in enumerate(self._owners)}
        self._reached: dict[bytes, int] = {}
        self._ends: dict[tuple[int, int], int] = {}

    def size(self, function: Body) -> int:
        """Its own variables come first, then those that it names, and then the rest in the order of declaration."""
        end = self._place(0, function.own)
        if not self._owners:
            return end
        named = self._named_in(function)
        rest = 0
        for name in named:
            if name not in self._reached:
                self._explore(name)
            rest = self._union(rest, self._reached[name])
            end = self._place(end, self._bodies[name].own)
        rest &= ~self._owners_among([function.name, *named])
        if (end, rest) not in self._ends:
            self._meter.spend(rest.bit_length() // 8)
            owners = (self._owners[bit.start()] for bit in _SET_BIT.finditer(f"{rest:b}"[::-1]))
            self._ends[end, rest] = self._place(end, [variable for owner in owners for variable in owner.own])
        return self._ends[end, rest]

    def _place(self, end: int, variables: Sequence[_Variable]) -> int:
        self._meter.spend(_PLACING * len(variables))
        for variable in variables:
            end = align_up(end, variable.alignment) + variable.size
        return end

    def _named_in(self, body: Body) -> list[bytes]:
        words = dict.fromkeys(self._source[body.start : body.end].translate(_WORDS_ONLY).split())
        return [word for word in words if word in self._bodies and word != body.name]

    def _union(self, one: int, other: int) -> int:
        if not (one and other):
            return one or other
        self._meter.spend(max(one.bit_length(), other.bit_length()) // 64)
        return one | other

    def _owners_among(self, names: Iterable[bytes]) -> int:
        found = 0
        for name in names:
            if name in self._bits:
                found = self._union(found, 1 << self._bits[name])
        return found

    def _explore(self, root: bytes) -> None:
        """Gabow's search for strongly connected components, with a list as its stack, since calls can nest deeply."""
        named = {root: self._named_in(self._bodies[root])}
        unfinished, places, cycle_starts = [root], {root: 0}, [0]
        path = [(root, iter(named[root]))]
        while path:
            caller, callees = path[-1]
            callee = next((each for each in callees if each not in self._reached), None)
            if callee is None:
                path.pop()
                if cycle_starts[-1] == places[caller]:
                    start = cycle_starts.pop()
                    self._finish(unfinished[start:], named)
                    del unfinished[start:]
            elif callee in places:
                while cycle_starts[-1] > places[callee]:
                    cycle_starts.pop()
            else:
                places[callee], named[callee] = len(unfinished), self._named_in(self._bodies[callee])
                cycle_starts.append(len(unfinished))
                unfinished.append(callee)
                path.append((callee, iter(named[callee])))

    def _finish(self, component: list[bytes], named: Mapping[bytes, list[bytes]]) -> None:
        """Functions that call one another in a cycle all reach the same variables."""
        reached = self._owners_among(component)
        for name in component:
            for callee in named[name]:
                reached = self._union(reached, self._reached.get(callee, 0))
        self._meter.spend(reached.bit_length() // 8)
        self._reached.update(dict.fromkeys(component, reached))
