"""Which NVIDIA drivers load an image, and which run a GPU."""

from functools import cache, lru_cache

from gpubin.model import Gpu, Version
from gpubin.vendors.interface import DriverNeed, Finding, Image, Software
from gpubin.vendors.nvidia.ptxtext import FOR_OPTIX
from gpubin.vendors.tables import gpu_table

_RUNTIME_TOO_NEW = "CUDA driver version is insufficient for CUDA runtime version"
_PTX_TOO_NEW = "the provided PTX was compiled with an unsupported toolchain"
_PTX_TOO_NEW_FOR_OPTIX = "Unsupported .version"


def _version(written: str) -> Version:
    major, _, minor = written.partition(".")
    return int(major), int(minor or 0)


@cache
def _releases() -> list[tuple[Version, Version, int]]:
    """Each CUDA release, its PTX version and its driver, oldest first."""
    rows = gpu_table("nvidia")["releases"].items()
    return [(_version(cuda), _version(row["ptx"]), row["driver"]) for cuda, row in rows]


def toolkits_for(device: str) -> tuple[Version | None, int | None]:
    """The first toolkit that compiles for a capability, and the major version of the last, if there is one."""
    row = gpu_table("nvidia")["capabilities"].get(device, {})
    return _version(row["first_toolkit"]) if row else None, row.get("last_toolkit")


def _supporting(device: str) -> tuple[int | None, int | None]:
    row = gpu_table("nvidia")["capabilities"].get(device, {})
    return row.get("first_driver"), row.get("last_driver")


def _branch_of(release: Version) -> int:
    """The first driver that supports a CUDA release. Past the end of the table, only that it is a later one."""
    newest, _, branch = _releases()[-1]
    if release > newest:
        return branch + 1
    return max((driver for cuda, _, driver in _releases() if cuda <= release), default=1)


def _installed(gpu: Gpu) -> int | None:
    # cuda-compat and JetPack both pair a kernel driver with a newer libcuda, which is what loads the code.
    return _branch_of(gpu.release) if gpu.release else gpu.driver


def _doubt(gpu: Gpu) -> str | None:
    if gpu.release is None and gpu.target in gpu_table("nvidia")["tegra"]:
        return "on Jetson the driver's number does not give its CUDA version, so give that with --cuda"
    return None


def _mismatch(gpu: Gpu) -> Finding | None:
    first, last = _supporting(gpu.target)
    for level in filter(None, (gpu.driver, _installed(gpu))):
        stated = f"driver {level}" if level == gpu.driver else "a driver for CUDA {}.{}".format(*gpu.release or ())
        if first and level < first:
            reason, way_out = f"this GPU needs driver {first} or newer", f"install driver {first} or newer"
        # A branch is the hundreds and tens of a version: 475.14 and 582.16 are late releases of 470 and 580.
        elif last and level >= last + 10:
            reason, way_out = f"this GPU's last driver is {last}", f"install driver {last}"
        else:
            continue
        reason, error = f"{reason}, so {stated} cannot run it", "no CUDA-capable device is detected"
        return Finding(verdict="none", cause="driver", reason=reason, workaround=way_out, error=error)
    return None


def _toolkit_floor(toolkit: Version) -> tuple[int, bool]:
    table = gpu_table("nvidia")["toolkit_drivers"]
    found = table.get(f"{toolkit[0]}.{toolkit[1]}") or table.get(str(toolkit[0]))
    older = [driver for key, driver in table.items() if _version(key) < toolkit]
    # Any driver in the table reads what is older than the table. For what is newer, only a lower bound is known.
    return (found, True) if found else (max(older), False) if older else (min(table.values()), True)


def _ptx_release(version: Version) -> tuple[Version, int, bool]:
    """The first CUDA release and driver that know a PTX version, and whether the table reaches that far."""
    for cuda, ptx, driver in _releases():
        if ptx >= version:
            return cuda, driver, True
    return _releases()[-1][0], _releases()[-1][2], False


def first_release_for(ptx_version: str | None) -> Version:
    """The first CUDA release that knows a PTX version, or the last in the table if none there does."""
    return _ptx_release(_version(ptx_version or "0"))[0]


@lru_cache(maxsize=1024)
def need(image: Image) -> DriverNeed:
    """The oldest driver that loads an image."""
    if image.kind == "ptx" and image.version is not None:
        error = _PTX_TOO_NEW_FOR_OPTIX if image.packaging == FOR_OPTIX else _PTX_TOO_NEW
        found = DriverNeed(*_ptx_release(_version(image.version))[1:], f"PTX {image.version}", error)
    elif image.toolkit is not None:
        found = DriverNeed(*_toolkit_floor(image.toolkit), f"code from CUDA {image.toolkit[0]}", _RUNTIME_TOO_NEW)
    else:
        found = DriverNeed(0, False, "code from an unknown toolkit", "")
    zstd_driver = gpu_table("nvidia")["zstd_driver"]
    if image.codec == "zstd" and found.at_least < zstd_driver:
        found = DriverNeed(zstd_driver, found.exact, "zstd-compressed code", "device kernel image is invalid")
    return found._replace(exact=False, cause="a group made by --concat") if image.grouped else found


def _runtime_need(image: Image) -> DriverNeed | None:
    """The runtime that registers an image is from the image's toolkit, and refuses an older driver before it loads."""
    toolkit = image.toolkit
    if image.kind == "ptx" and image.version is not None:
        toolkit = _ptx_release(_version(image.version))[0]
    if toolkit is None or not image.registered:
        return None
    return DriverNeed(*_toolkit_floor(toolkit), f"the CUDA {toolkit[0]} runtime", _RUNTIME_TOO_NEW)


DRIVER = Software(
    name="driver",
    is_driver=True,
    installed=_installed,
    need=need,
    runtime_need=_runtime_need,
    supporting=_supporting,
    doubt=_doubt,
    mismatch=_mismatch,
)
