"""The environment variables with which users hide and reorder GPUs."""

from collections.abc import Iterable, Sequence

from gpubin.model import Gpu


def visible(setting: str | None, uuids: Sequence[str]) -> list[int]:
    """The places that a list of indices and starts of UUIDs selects. Runtimes stop at the first invalid item."""
    if setting is None:
        return list(range(len(uuids)))
    chosen: list[int] = []
    for item in setting.lower().replace(" ", "").split(","):
        by_uuid = item.startswith("gpu-")
        named = [at for at, uuid in enumerate(uuids) if (uuid.lower().startswith(item) if by_uuid else item == str(at))]
        if len(named) != 1:
            break
        chosen += named
    return list(dict.fromkeys(chosen))


def distinct(gpus: Iterable[Gpu]) -> list[Gpu]:
    """The first of each set of identical GPUs."""
    found: dict[tuple[str, str], Gpu] = {}
    for gpu in gpus:
        found.setdefault((gpu.name, gpu.target), gpu)
    return list(found.values())
