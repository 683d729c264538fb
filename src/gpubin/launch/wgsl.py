"""The declarations of a WGSL module that has already compiled. wgpu offers no reflection of its own.

Specification: https://www.w3.org/TR/WGSL/, and https://www.w3.org/TR/WGSL/#alignment-and-size for the layout of types.
"""

import re
from collections.abc import Mapping, Sequence

from gpubin.errors import UsageError
from gpubin.launch.slots import BufferSlot, ShaderType, scalar

_COMMENT_START = re.compile(r"//[^\n\v\f\r\x85\u2028\u2029]*|/\*")
_BLOCK_MARK = re.compile(r"/\*|\*/|\Z")
_TOKEN = re.compile(r"\w+|\S")
_SUFFIXES = {"f": "f32", "h": "f16", "i": "i32", "u": "u32"}
_SCALARS = ("f16", "f32", "f64", "i32", "i64", "u32", "u64")
_SHAPED = re.compile(r"(?:vec|mat([234])x)([234])([fhiu]?)")
_LENGTH = re.compile(r"\barrayLength\b(?:\s*\(\s*&\s*(\w+)(?:\s*\.\s*\w+)?\s*,?\s*\))?")
_LARGEST_TYPE = 1 << 27
Tokens = Sequence[str]


class _UnknownError(Exception):
    """Valid WGSL that is beyond this reader."""


def without_comments(source: str) -> str:
    """Comments become spaces, so that positions hold. Block comments nest, and an unclosed one runs to the end."""
    pieces, end = [], 0
    while start := _COMMENT_START.search(source, end):
        pieces.append(source[end : start.start()])
        end, depth = start.end(), int(start[0] == "/*")
        while depth and (mark := _BLOCK_MARK.search(source, end)):
            end, depth = mark.end(), depth + (1 if mark[0] == "/*" else -1)
        pieces.append(" " * (end - start.start()))
    return "".join(pieces) + source[end:]


def _split(tokens: Tokens) -> list[Tokens]:
    """At the commas that are in no brackets."""
    items: list[list[str]] = [[]]
    round_, angle = 0, 0
    for token in tokens:
        round_ += (token == "(") - (token == ")")
        angle += 0 if round_ else (token == "<") - (token == ">")
        if token == "," and not round_ and not angle:
            items.append([])
        else:
            items[-1].append(token)
    return [item for item in items if item]


def _attributes(tokens: Tokens) -> tuple[dict[str, Tokens], Tokens]:
    found: dict[str, Tokens] = {}
    at = 0
    while at + 1 < len(tokens) and tokens[at] == "@":
        name, start = tokens[at + 1], at + 2
        at, depth = start, 0
        while at < len(tokens) and (depth or (at == start and tokens[at] == "(")):
            depth += (tokens[at] == "(") - (tokens[at] == ")")
            at += 1
        found[name] = [token for token in tokens[start + 1 : at - 1] if token != ","]
    return found, tokens[at:]


def _padded(data: bytes, alignment: int) -> bytes:
    return data + bytes(-len(data) % alignment)


class WgslModule:
    def __init__(self, source: str) -> None:
        self.code = source
        self._bare = without_comments(source)
        self._declared: dict[str, tuple[dict[str, Tokens], Tokens]] = {}
        declaration, depth = [], 0
        for token in _TOKEN.findall(self._bare):
            declaration.append(token)
            depth += (token == "{") - (token == "}")
            if not depth and token in (";", "}"):
                attributes, tokens = _attributes(declaration)
                if len(tokens) > 2 and tokens[0] in ("var", "fn", "struct", "alias", "const"):
                    name = tokens[tokens.index(">") + 1] if tokens[1] == "<" else tokens[1]
                    self._declared[name] = (attributes, tokens[:-1])
                declaration = []
        self.entries = [name for name, (attributes, _) in self._declared.items() if "compute" in attributes]
        self.has_loop = re.search(r"\b(?:for|while|loop)\b", self._bare) is not None

    def slots(self, entry: str) -> list[BufferSlot]:
        """Every declared binding. Entry points may give one number different meanings, and then only ours counts."""
        used, waiting = set(), [entry]
        while waiting:
            if (name := waiting.pop()) not in used and name in self._declared:
                used.add(name)
                waiting += self._declared[name][1]
        slots: dict[tuple[int, int], BufferSlot] = {}
        for name, (attributes, tokens) in self._declared.items():
            if tokens[0] == "var" and "binding" in attributes and (tokens[1] == "<" or name in used):
                slot = self._slot(name, attributes, tokens)
                if name in used or slot[:2] not in slots:
                    slots[slot.group, slot.binding] = slot
        return [slots[place] for place in sorted(slots)]

    def _slot(self, name: str, attributes: Mapping[str, Tokens], tokens: Tokens) -> BufferSlot:
        if tokens[1] != "<":
            raise UsageError(f"{name} is a texture or sampler, and only buffers can be bound")
        colon = tokens.index(":")
        storage = "storage" if "read_write" in tokens[:colon] else "read-only-storage"
        kind = "uniform" if tokens[2] == "uniform" else storage
        try:
            group, binding = self._number(attributes["group"]), self._number(attributes["binding"])
        except (_UnknownError, RecursionError):
            raise UsageError(f"cannot work out the group and binding of {name}; write them as numbers") from None
        try:
            laid_out = self._type(tokens[colon + 1 :])
        except (_UnknownError, RecursionError):
            laid_out = None
        return BufferSlot(group, binding, name, kind, laid_out, "".join(tokens[colon + 1 :]).replace(",", ", "))

    def _number(self, tokens: Tokens) -> int:
        """Literals, constants and arithmetic on them."""
        for operators in ("+-", "*/%"):
            depth = 0
            for at in range(len(tokens) - 1, 0, -1):
                depth += (tokens[at] == ")") - (tokens[at] == "(")
                if not depth and tokens[at] in operators:
                    left, right = self._number(tokens[:at]), self._number(tokens[at + 1 :])
                    if tokens[at] in "/%":
                        if left < 0 or right <= 0:
                            raise _UnknownError
                        return left // right if tokens[at] == "/" else left % right
                    return {"+": left + right, "-": left - right, "*": left * right}[tokens[at]]
        if len(tokens) > 2 and tokens[0] in ("(", "u32", "i32") and tokens[-1] == ")":
            return self._number(tokens[1:-1] if tokens[0] == "(" else tokens[1:])
        if len(tokens) == 1 and (literal := re.fullmatch(r"(0[xX][0-9a-fA-F]+|0|[1-9][0-9]*)[iu]?", tokens[0])):
            return int(literal[1], 0)
        if len(tokens) == 1 and (found := self._declared.get(tokens[0])) and found[1][0] == "const":
            return self._number(found[1][found[1].index("=") + 1 :])
        raise _UnknownError

    def _type(self, tokens: Tokens) -> ShaderType:
        name, inner = tokens[0], _split(tokens[2:-1])
        if name in self._declared:
            body = self._declared[name][1]
            return self._struct(body[3:]) if body[0] == "struct" else self._type(body[3:])
        if name in _SCALARS:
            return ShaderType(scalar(name), len(scalar(name)))
        if name == "atomic":
            return self._type(inner[0])
        if shaped := _SHAPED.fullmatch(name):
            element = scalar(_SUFFIXES[shaped[3]]) if shaped[3] else self._type(inner[0]).fixed
            vector, alignment = element * int(shaped[2]), len(element) * (2 if shaped[2] == "2" else 4)
            return ShaderType(_padded(vector, alignment) * int(shaped[1]) if shaped[1] else vector, alignment)
        if name != "array":
            raise _UnknownError
        item = self._type(inner[0])
        element = _padded(item.fixed, item.alignment)
        if len(inner) == 1:
            return ShaderType(b"", item.alignment, element)
        count = self._number(inner[1])
        if not 0 < count * len(element) <= _LARGEST_TYPE:
            raise _UnknownError
        return ShaderType(element * count, item.alignment)

    def _struct(self, tokens: Tokens) -> ShaderType:
        fixed, widest = b"", 1
        for member in _split(tokens):
            attributes, name_and_type = _attributes(member)
            item = self._type(name_and_type[2:])
            alignment = self._number(attributes["align"]) if "align" in attributes else item.alignment
            size = self._number(attributes["size"]) if "size" in attributes else len(item.fixed)
            if alignment < 1 or len(fixed) + alignment + size > _LARGEST_TYPE:
                raise _UnknownError
            fixed, widest = _padded(fixed, alignment) + item.fixed.ljust(size, b"\0"), max(widest, alignment)
            if item.repeated:
                return ShaderType(fixed, widest, item.repeated)
        return ShaderType(_padded(fixed, widest), widest)

    def can_extend(self, slot: BufferSlot) -> bool:
        """Whether the binding can be made longer without the shader seeing it."""
        measured = {call[1] for call in _LENGTH.finditer(self._bare)}
        # A length taken through a pointer could be that of any binding.
        for name in measured:
            if name not in self._declared or re.search(rf"\blet\s+{name}\b|\b{name}\s*:\s*ptr\b", self._bare):
                return False
        return slot.type is not None or slot.name not in measured

    def hiding(self, extra: Mapping[str, int]) -> str:
        """The source, with `arrayLength` short by the `extra` elements of each binding."""
        pieces, position = [], 0
        for call in _LENGTH.finditer(self._bare):
            if extra.get(call[1]):
                pieces += [self.code[position : call.start()], f"({call[0]} - {extra[call[1]]}u)"]
                position = call.end()
        return "".join(pieces) + self.code[position:]
