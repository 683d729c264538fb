"""The public names, which `gpubin` itself hands out."""

from gpubin.analysis.check.check import check
from gpubin.analysis.check.result import Check, Verdict
from gpubin.analysis.diff.diff import Change, Diff, diff
from gpubin.analysis.gate.gate import Gate, GateRow, gate
from gpubin.analysis.kernel.show import Shown, show
from gpubin.analysis.report.report import report
from gpubin.analysis.size.size import Size, SizeRow, size
from gpubin.analysis.snapshot.snapshot import snapshot
from gpubin.analysis.summary import Summary, summary
from gpubin.errors import GpubinError, InputError, OutputError, ReadError, RefusedError, UsageError
from gpubin.fleet.scan import Scan, scan
from gpubin.inventory.binary import Binary, open
from gpubin.inventory.names import demangle
from gpubin.inventory.objects import CodeObject
from gpubin.io.limits import Limits
from gpubin.loading.gpus import gpus
from gpubin.model import BuildInfo, Kernel, Location, Param, Problem
from gpubin.rewrite.extract import extract
from gpubin.rewrite.precompile.precompile import Precompiled, precompile
from gpubin.rewrite.prune.prune import Pruned, prune
from gpubin.toolchain.build import Build, Built, build
from gpubin.toolchain.cache.store import Cache, CacheEntry, cache
from gpubin.toolchain.manifest import Manifest, manifest

__all__ = [
    "Binary",
    "Build",
    "BuildInfo",
    "Built",
    "Cache",
    "CacheEntry",
    "Change",
    "Check",
    "CodeObject",
    "Diff",
    "Gate",
    "GateRow",
    "GpubinError",
    "InputError",
    "Kernel",
    "Limits",
    "Location",
    "Manifest",
    "OutputError",
    "Param",
    "Precompiled",
    "Problem",
    "Pruned",
    "ReadError",
    "RefusedError",
    "Scan",
    "Shown",
    "Size",
    "SizeRow",
    "Summary",
    "UsageError",
    "Verdict",
    "build",
    "cache",
    "check",
    "demangle",
    "diff",
    "extract",
    "gate",
    "gpus",
    "manifest",
    "open",
    "precompile",
    "prune",
    "report",
    "scan",
    "show",
    "size",
    "snapshot",
    "summary",
]
