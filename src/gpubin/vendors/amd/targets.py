"""AMD target names, such as `gfx90a:xnack-`, and where they are spelled out.

Specification: https://llvm.org/docs/AMDGPUUsage.html#target-id
"""

import re

# The processor numbers in the low byte of e_flags, from LLVM's AMDGPU ELF definitions as of December 2026.
_NUMBERS = """
    20 600  21 601  22 700  23 701  24 702  25 703  26 704  28 801  29 802  2a 803  2b 810  2c 900  2d 902  2e 904
    2f 906  30 908  31 909  32 90c  33 1010  34 1011  35 1012  36 1030  37 1031  38 1032  39 1033  3a 602  3b 705
    3c 805  3d 1035  3e 1034  3f 90a  40 940  41 1100  42 1013  43 1150  44 1103  45 1036  46 1101  47 1102  48 1200
    49 1250  4a 1151  4b 941  4c 942  4e 1201  4f 950  50 1310  51 9-generic  52 10-1-generic  53 10-3-generic
    54 11-generic  55 1152  57 1154  58 1153  59 12-generic  5a 1251  5b 12-5-generic  5c 1172  5d 1170  5e 1171
    5f 9-4-generic  62 11-7-generic  63 13-generic
"""
PROCESSORS = {int(number, 16): f"gfx{name}" for number, name in re.findall(r"(\S+) (\S+)", _NUMBERS)}

# Processors can hold hyphens and features can end in one, so counting hyphens cannot find the target in an id.
_TARGET = re.compile(r"(?:^|-)((?:gfx\d|sm_\d|amdgcnspirv).*)")
PATTERN, BUILT = r"gfx\d|amdgcn", r"gfx\d[\w:+-]+|amdgcnspirv"
_GPU = re.compile(r"gfx\d{1,2}\d[0-9a-f](?::(?:xnack|sramecc)[+-])*")
_SETTINGS = {2: "-", 3: "+"}


def split(target: str) -> tuple[str, dict[str, str]]:
    """The processor, and each stated feature with its `+` or `-`."""
    processor, *features = target.split(":")
    return processor, {feature[:-1]: feature[-1:] for feature in features if feature}


def join(processor: str, features: dict[str, str]) -> str:
    return ":".join([processor, *(name + features[name] for name in sorted(features))])


def from_id(entry_id: str) -> str | None:
    """The target at the end of a bundle entry's id or of a triple, if there is one."""
    match = _TARGET.search(entry_id)
    # Code object v3 wrote features as `gfx906+xnack`, and meant something else by them.
    return join(*split(re.sub(r"^([^:+]+)\+.*", r"\1", match[1]))) if match else None


def from_flags(flags: int, *, with_features: bool) -> str | None:
    """The target in an ELF header. Before code object v4 the feature bits cannot say "any", so they are left out."""
    processor = PROCESSORS.get(flags & 0xFF)
    if processor is None or not with_features:
        return processor
    stated = {"xnack": flags >> 8 & 3, "sramecc": flags >> 10 & 3}
    return join(processor, {name: _SETTINGS[value] for name, value in stated.items() if value in _SETTINGS})


def conflict(one: str, other: str) -> bool:
    """Whether no GPU could be both."""
    (processor, features), (other_processor, other_features) = split(one), split(other)
    return processor != other_processor or any(other_features.get(name, on) != on for name, on in features.items())


def gpu_target(written: str) -> str | None:
    written = written.removeprefix("amdgcn-amd-amdhsa--")
    return join(*split(written)) if _GPU.fullmatch(written) else None


def order(target: str) -> tuple[object, ...]:
    """gfx90a before gfx942 before gfx1030, then generic targets."""
    if digits := re.match(r"gfx([0-9a-f]{3,4})\b(.*)", target, re.DOTALL):
        return 0, int(digits[1], 16), digits[2]
    generic = re.match(r"gfx(\d{1,9})(.*)", target, re.DOTALL)
    return (1, int(generic[1]), generic[2]) if generic else (2, 0, target)


def remoteness(text: str, device: str) -> tuple[int, int]:
    # A name ends in two hexadecimal digits after the major version.
    numbers = [int(match[1], 16) for name in (text, device) if (match := re.match(r"gfx([0-9a-f]{1,6})", name))]
    if len(numbers) < 2:
        return 0, 0
    built, gpu = numbers
    return 1 + (built >> 8 != gpu >> 8), abs(built - gpu)
