"""Regenerate src/gpubin/vendors/nvidia/opcodes.toml by asking nvdisasm about every one of the 4,096 opcodes.

    python scripts/generate_sass_opcodes.py PATH_TO_NVDISASM > src/gpubin/vendors/nvidia/opcodes.toml

No compiled code goes into the table, so any library can be used to check it.
"""

import random
import re
import struct
import subprocess
import sys
import tempfile
import textwrap
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

OPCODES = 4096
OPERATION = 0x1FF
"""The other three bits of an opcode choose the form of the operands."""
ALWAYS = 0x7000
"""The predicate that is always true."""
NO_WAITING = 0x000FC000 << 32
"""Scheduling bits that name no scoreboard."""
UNIFORM = 1 << 27
"""Forms with a uniform register exist only with this bit set."""
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?([A-Z]\w*)")
TARGETS = ("75", "80", "86", "87", "88", "89", "90a", "100a", "101a", "103a", "107a", "110a", "120a", "121a")
"""An `a` target has all the instructions of the plain one."""
NEED_MODIFIERS = (
    *(0x011, 0x03E, 0x045, 0x05B, 0x05C, 0x05D, 0x091, *range(0x104, 0x108), *range(0x110, 0x114)),
    *(0x140, 0x15C, 0x177, 0x178, 0x17E, 0x17F, 0x18A, 0x18C, 0x18D, 0x1A4, 0x1A5, 0x1AE, 0x1C8, 0x1EA),
)
"""Operations that nvdisasm does not even recognise with blank modifiers, such as a conversion from no type."""


def disassemble(tool, target, opcodes, modifiers):
    """The mnemonics and opcodes of the legal combinations, and the opcodes of those that were at least recognised."""
    words = [(ALWAYS | opcode, NO_WAITING | bits) for opcode in opcodes for bits in modifiers]
    recognised = None
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "code.bin")
        while words:
            path.write_bytes(b"".join(struct.pack("<QQ", *word) for word in words))
            done = subprocess.run([tool, "-ndf", "-b", f"SM{target}", path], capture_output=True, text=True)
            if recognised is None:
                absent = positions(r"Unrecognized operation.* at address 0x(\w+)", done.stderr)
                recognised = {low % OPCODES for index, (low, _) in enumerate(words) if index not in absent}
            if not done.returncode:
                listing = INSTRUCTION.findall(done.stdout)
                return {(name, words[int(at, 16) // 16][0] % OPCODES) for at, name in listing}, recognised
            # One illegal instruction means no output, so take out those that it names and ask again.
            refused = positions(r"at address 0x(\w+)", done.stderr)
            if not refused:
                sys.exit(f"nvdisasm failed on sm_{target}: {done.stderr[-400:]}")
            words = [word for index, word in enumerate(words) if index not in refused]
    return set(), recognised


def positions(pattern, errors):
    return {int(at, 16) // 16 for at in re.findall(pattern, errors)}


def table(tool, target):
    named, doubtful = disassemble(tool, target, range(OPCODES), (0, UNIFORM))
    doubtful |= {opcode for opcode in range(OPCODES) if opcode & OPERATION in NEED_MODIFIERS}
    chance = random.Random(0)
    modifiers = [chance.getrandbits(28) & (chance.getrandbits(28) | UNIFORM) for _ in range(48)]
    # The sizes that a conversion goes between.
    modifiers += [form | to << 11 | of << 20 for to in (1, 2, 3) for of in (1, 2, 3) for form in (0, UNIFORM)]
    named |= disassemble(tool, target, sorted(doubtful - {opcode for _, opcode in named}), modifiers)[0]
    opcodes = defaultdict(list)
    for name, opcode in sorted(named):
        opcodes[name].append(f"{opcode:03x}")
    text = " ".join(f"{name}:{','.join(each)}" for name, each in opcodes.items())
    return f"{target.rstrip('a')} = '''\n{textwrap.fill(text, 120, break_long_words=False)}\n'''"


def main(tool):
    release = re.search(r"V([\d.]+)", subprocess.check_output([tool, "--version"], text=True))[1]
    print(f"# Written by scripts/generate_sass_opcodes.py from nvdisasm {release}. Do not edit.")
    print("# For each architecture: a mnemonic, then the low 12 bits of its instructions in hex.")
    print("[opcodes]")
    with ThreadPoolExecutor(4) as pool:
        for text in pool.map(partial(table, tool), TARGETS):
            print(text, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
