"""NVIDIA, as the registry sees it."""

from typing import TYPE_CHECKING

from gpubin.model import Gpu, Kernel, Occupancy
from gpubin.vendors import tables
from gpubin.vendors.interface import RuntimeNames, Vendor
from gpubin.vendors.nvidia import compat, drivers, fatbin, kinds, nvrtc, targets

if TYPE_CHECKING:
    from gpubin.vendors.precompiler import Precompiler


def _occupancy(kernel: Kernel, target: str, block: int | None, dynamic_shared: int) -> Occupancy | None:
    from gpubin.vendors.nvidia.occupancy import occupancy

    return occupancy(kernel, target, block, dynamic_shared)


def _local_gpus() -> tuple[list[Gpu], str]:
    from gpubin.vendors.nvidia.local import local_gpus

    return local_gpus()


def _precompiler() -> "Precompiler":
    from gpubin.vendors.nvidia.ptxas import PTXAS

    return PTXAS


NVIDIA = Vendor(
    name="nvidia",
    title="NVIDIA",
    platform="CUDA",
    runtime_names=RuntimeNames(
        library="cudart",
        companions="cublas|cublaslt|cusparse|cusolver|cufft|curand|cupti|nvrtc|nvjitlink",
        package=r"nvidia-cuda-runtime(-cu\d+)?|cuda-cudart.*|cudatoolkit|libcudart[\d.]+",
        tag="cuda|cu",
    ),
    kinds=kinds.KINDS,
    containers=(fatbin.FORMAT,),
    target_pattern=targets.PATTERN,
    kind_for=lambda target: "ptx" if target.startswith("compute_") else "ltoir" if "lto_" in target else "cubin",
    target_order=targets.order,
    architecture=targets.architecture,
    generation=targets.generation,
    is_newer=targets.is_newer,
    home_gpu=targets.home_gpu,
    built_targets=targets.built_targets,
    conflict=targets.conflict,
    catalogue=lambda: tables.catalogue("nvidia"),
    gpu_target=targets.gpu_target,
    brands=("nvidia", "geforce", "tesla", "jetson", "grid", "quadro(?!rtx)"),
    local_gpus=_local_gpus,
    fit=compat.image_fit,
    is_specific=lambda target: target.endswith(("a", "f")),
    tie_break=lambda target: not target.endswith("a"),
    software=drivers.DRIVER,
    occupancy=_occupancy,
    remoteness=targets.remoteness,
    advice=compat.advice,
    other_build=compat.other_build,
    no_image=compat.no_image,
    file_findings=nvrtc.findings,
    precompiler=_precompiler,
)
