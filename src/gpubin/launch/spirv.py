"""The entry points and buffer bindings of a SPIR-V module that has already compiled.

Specification: https://registry.khronos.org/SPIR-V/specs/unified1/SPIRV.html
"""

import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from gpubin.errors import InputError, UsageError
from gpubin.launch.slots import BufferSlot

MAGIC = b"\x03\x02\x23\x07"
_NAME, _ENTRY_POINT, _STRUCT, _POINTER, _VARIABLE, _ARRAY_LENGTH = 5, 15, 30, 32, 59, 68
_DECORATE, _MEMBER_DECORATE, _LOOP_MERGE = 71, 72, 246
_FEWEST_OPERANDS = {_NAME: 1, _ENTRY_POINT: 3, _STRUCT: 1, _POINTER: 3, _VARIABLE: 3, _ARRAY_LENGTH: 3}
_FEWEST_OPERANDS |= {_DECORATE: 2, _MEMBER_DECORATE: 3}
_BUFFER_BLOCK, _NON_WRITABLE, _BINDING, _SET = 3, 24, 33, 34
_GL_COMPUTE, _UNIFORM, _STORAGE_BUFFER = 5, 2, 12


def _instructions(code: bytes, source: str) -> Iterator[tuple[int, tuple[int, ...]]]:
    if len(code) % 4 or len(code) < 20:
        raise InputError(f"{source}: the SPIR-V is cut short, at {len(code):,} bytes")
    words, at = struct.unpack(f"<{len(code) // 4}I", code), 5
    while at < len(words):
        count, opcode = divmod(words[at], 1 << 16)
        if not _FEWEST_OPERANDS.get(opcode, 0) < count <= len(words) - at:
            raise InputError(f"{source}: offset {at * 4:#x}: a SPIR-V instruction has an impossible length")
        yield opcode, words[at + 1 : at + count]
        at += count


def _string(words: Sequence[int]) -> str:
    return struct.pack(f"<{len(words)}I", *words).partition(b"\0")[0].decode(errors="replace")


class SpirvModule:
    def __init__(self, code: bytes, source: str) -> None:
        self.code = code
        self._by_opcode: dict[int, list[tuple[int, ...]]] = defaultdict(list)
        for opcode, operands in _instructions(code, source):
            self._by_opcode[opcode].append(operands)
        self.entries = [_string(name) for model, _, *name in self._by_opcode[_ENTRY_POINT] if model == _GL_COMPUTE]
        self.has_loop = bool(self._by_opcode[_LOOP_MERGE])
        self._marks = {(target, mark): value[0] if value else 0 for target, mark, *value in self._by_opcode[_DECORATE]}

    def _place(self, variable: int) -> tuple[int, int] | None:
        binding = self._marks.get((variable, _BINDING))
        return None if binding is None else (self._marks.get((variable, _SET), 0), binding)

    def slots(self, entry: str) -> list[BufferSlot]:
        names = {target: _string(name) for target, *name in self._by_opcode[_NAME]}
        pointees = {pointer: pointee for pointer, _, pointee, *_ in self._by_opcode[_POINTER]}
        members = {block: len(types) for block, *types in self._by_opcode[_STRUCT]}
        locked = {operands[:2] for operands in self._by_opcode[_MEMBER_DECORATE] if operands[2] == _NON_WRITABLE}
        slots = {}
        for pointer, variable, storage, *_ in self._by_opcode[_VARIABLE]:
            if (place := self._place(variable)) is None:
                continue
            block = pointees.get(pointer, 0)
            name = names.get(variable) or names.get(block, "")
            if storage not in (_UNIFORM, _STORAGE_BUFFER):
                raise UsageError(f"binding {place[1]} is an image or sampler, and only buffers can be bound")
            is_locked = all((block, member) in locked for member in range(members.get(block, 1)))
            kind = "read-only-storage" if is_locked or (variable, _NON_WRITABLE) in self._marks else "storage"
            is_uniform = storage == _UNIFORM and (block, _BUFFER_BLOCK) not in self._marks
            slots[place] = BufferSlot(*place, name, "uniform" if is_uniform else kind)
        return [slots[place] for place in sorted(slots)]

    def can_extend(self, slot: BufferSlot) -> bool:
        """Whether the binding can be made longer without the shader seeing it."""
        measured = {self._place(variable) for _, _, variable, *_ in self._by_opcode[_ARRAY_LENGTH]}
        return None not in measured and slot[:2] not in measured

    def hiding(self, extra: Mapping[str, int]) -> bytes:
        return self.code
