"""NVIDIA target names, such as `sm_90a` and `compute_80`, and compute capabilities, such as `9.0`."""

import re

from gpubin.vendors.tables import gpu_table

PATTERN = r"sm_?\d\d|(?:compute|lto|tile)_\d\d|nvptx"
_PARTS = re.compile(r"([a-z]+)_(\d{1,9})(.*)", re.DOTALL)


def number(capability: str) -> int:
    """`10.3` as 103."""
    major, minor = capability.split(".")
    return int(major) * 10 + int(minor)


def capability(sm: int) -> str:
    return f"{sm // 10}.{sm % 10}"


def gpu_target(written: str) -> str | None:
    written = re.sub(r"(?:\+ptx|-real|-virtual)$", "", written)
    # CMake writes a bare number. Only known ones count, which keeps out models and drivers such as 580.
    if re.fullmatch(r"\d{2,3}[af]?", written):
        known = capability(int(written.rstrip("af")))
        return known if known in gpu_table("nvidia")["capabilities"] else None
    forms = r"([1-9]\d?)\.(\d)[af]?|(?:sm|compute)[_-]?([1-9]\d?)(\d)[af]?|\(([1-9]\d?), *(\d)\)"
    match = re.fullmatch(forms, written)
    return capability(int("".join(filter(None, match.groups())))) if match else None


def architecture(target: str) -> str:
    match = _PARTS.match(target)
    return match[2] if match else target


def conflict(listed: str, own: str) -> bool:
    # Toolkits differ in where they record the `a` and `f` suffixes, so only the number is compared.
    return architecture(listed) != architecture(own)


def order(target: str) -> tuple[object, ...]:
    """Machine code first, and sm_90 before sm_100."""
    match = _PARTS.match(target)
    form, sm, suffix = match.groups() if match else (target, "0", "")
    return {"sm": 0, "compute": 1}.get(form, 2), form, int(sm), suffix


def remoteness(text: str, device: str) -> tuple[int, int]:
    match = re.match(r"(?:sm|compute)_(\d{1,6})", text)
    if match is None:
        return 0, 0
    built, gpu = int(match[1]), number(device)
    return 1 + (built // 10 != gpu // 10), abs(built - gpu)


def _sm(target: str) -> int:
    return int(match[2]) if (match := _PARTS.match(target)) else 0


def home_gpu(target: str) -> str:
    return capability(_sm(target))


def generation(target: str) -> str:
    # Turing shares Volta's major version, and toolkits drop the two at different times.
    return "75" if _sm(target) == 75 else str(_sm(target) // 10)


def is_newer(target: str, device: str) -> bool:
    return _sm(target) > number(device)


def built_targets(word: str) -> list[str]:
    """PyTorch writes `9.0a+PTX`, CMake `90-real`, `90-virtual` or `90` for both, and nvcc `sm_90`."""
    if re.fullmatch(r"(?:sm|compute)_\d{2,3}[af]?", word):
        return [word]
    if torch := re.fullmatch(r"(\d{1,2})\.(\d[af]?)(\+ptx)?", word):
        return [f"{form}_{torch[1]}{torch[2]}" for form in (("sm", "compute") if torch[3] else ("sm",))]
    if cmake := re.fullmatch(r"(\d{2,3}[af]?)(?:-(real|virtual))?", word):
        forms = {"real": ("sm",), "virtual": ("compute",)}.get(cmake[2], ("sm", "compute"))
        return [f"{form}_{cmake[1]}" for form in forms]
    return []
