"""Whether PTX uses instructions that an older GPU lacks, which shows that it was left out on purpose.

The capabilities are from the "Target ISA notes" of https://docs.nvidia.com/cuda/parallel-thread-execution/
"""

import re

from gpubin.vendors.nvidia.targets import number

_FIRST_CAPABILITY = {
    53: rb"(?:add|sub|mul|fma)(?:\.\w+)*\.f16(?:x2)?\s",
    60: rb"(?:atom|red)(?:\.\w+)*\.f64\s",
    61: rb"dp[24]a\.",
    70: rb"w?mma\.|match\.a|nanosleep\.|(?:ld|st|atom)\.(?:acquire|release|relaxed)\.",
    75: rb"ldmatrix\.|movmatrix\.|tanh\.approx|mma\.[\w.]*\.m16n8k8\.",
    80: rb"cp\.async|mbarrier\.|redux\.|\w+(?:\.\w+)*\.(?:bf16|tf32)|mma\.[\w.]*\.(?:m16n8k(?:16|32|64)|f64)\b",
    89: rb"(?:cvt|mma)\.[\w.]*\.e[45]m[23]",
    90: rb"wgmma\.|cp\.(?:reduce\.)?async\.bulk|barrier\.cluster|griddepcontrol\.|stmatrix\.|elect\.|mapa\.|multimem\.",
    100: rb"tcgen05\.|clusterlaunchcontrol\.|st\.bulk|\w+(?:\.\w+)*\.(?:f32x2|e2m[13]|e3m2|ue8m0)",
}


def uses_newer_instructions(ptx: memoryview, device: str) -> bool:
    newer = [pattern for first, pattern in _FIRST_CAPABILITY.items() if first > number(device)]
    return bool(newer) and re.search(rb"[\s{](?:" + b"|".join(newer) + b")", ptx) is not None
