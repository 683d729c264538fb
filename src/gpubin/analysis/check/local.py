"""The GPUs of this machine, found without loading any vendor library."""

import re
import shutil
import subprocess
from pathlib import Path

from gpubin.errors import UsageError
from gpubin.model import Gpu

KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")


def local_gpus() -> list[Gpu]:
    nvidia, why_not = _nvidia()
    found = [*nvidia, *_amd()]
    if not found:
        raise UsageError(f"no GPU found on this machine: {why_not}, and the kernel lists no AMD GPU; name one instead")
    return list(dict.fromkeys(found))


def _nvidia() -> tuple[list[Gpu], str]:
    program = shutil.which("nvidia-smi")
    if program is None:
        return [], "nvidia-smi is not on PATH"
    command = [program, "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return [], f"nvidia-smi did not run ({error})"
    found = []
    for line in done.stdout.splitlines() if done.returncode == 0 else ():
        if capability := re.search(r",\s*(\d{1,2}\.\d)\s*(?:,|$)", line):
            driver = re.search(r",\s*(\d{3,4})\.\d+", line)
            found.append(Gpu(line.split(",")[0].strip(), "nvidia", capability[1], int(driver[1]) if driver else None))
    said = " ".join((done.stderr or done.stdout).split())[:200]
    return found, f"nvidia-smi lists none{f' ({said})' if said else ''}"


def _amd() -> list[Gpu]:
    found = []
    for node in sorted(KFD_NODES.glob("*/properties")):
        try:
            match = re.search(r"^gfx_target_version (\d+)$", node.read_text(errors="replace"), re.MULTILINE)
        except OSError:
            # A container may see nodes that it is not allowed to read.
            continue
        # Major, minor and stepping, two decimal digits each. CPUs have 0.
        if match and (version := int(match[1])):
            target = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
            found.append(Gpu(target, "amd", target))
    return found
