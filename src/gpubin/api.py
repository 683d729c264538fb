"""The public names, which `gpubin` itself hands out. `as` tells type checkers that each is exported."""

# ruff: noqa: I001 (the sorter would give each name a statement of its own)
from gpubin.analysis.check.check import check as check
from gpubin.analysis.check.result import Check as Check, Verdict as Verdict
from gpubin.analysis.diff.diff import Change as Change, Diff as Diff, diff as diff
from gpubin.analysis.gate.gate import Gate as Gate, GateRow as GateRow, gate as gate
from gpubin.analysis.kernel.show import Shown as Shown, show as show
from gpubin.analysis.report.report import report as report
from gpubin.analysis.size.rows import PackageRow as PackageRow, SizeRow as SizeRow
from gpubin.analysis.size.size import Size as Size, size as size
from gpubin.analysis.snapshot.snapshot import snapshot as snapshot
from gpubin.analysis.summary import Summary as Summary, summary as summary
from gpubin.errors import GpubinError as GpubinError, InputError as InputError, OutputError as OutputError
from gpubin.errors import ReadError as ReadError, RefusedError as RefusedError, UsageError as UsageError
from gpubin.fleet.scan import Scan as Scan, scan as scan
from gpubin.inventory.binary import Binary as Binary, open as open
from gpubin.inventory.names import demangle as demangle
from gpubin.inventory.objects import CodeObject as CodeObject
from gpubin.io.limits import Limits as Limits
from gpubin.loading.gpus import gpus as gpus
from gpubin.model import BuildInfo as BuildInfo, Kernel as Kernel, Param as Param
from gpubin.model import Location as Location, Problem as Problem
from gpubin.rewrite.extract import extract as extract
from gpubin.rewrite.precompile import Precompiled as Precompiled, precompile as precompile
from gpubin.rewrite.prune.prune import Pruned as Pruned, prune as prune
from gpubin.toolchain.build import Build as Build, Built as Built, build as build
from gpubin.toolchain.cache.store import Cache as Cache, CacheEntry as CacheEntry, cache as cache
from gpubin.toolchain.manifest import Manifest as Manifest, manifest as manifest
