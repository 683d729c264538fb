"""Check a kernel's arguments, launch it on arrays, and compare its results with those of another."""

from gpubin.launch.arguments import Binding, InOut, Out, bind
from gpubin.launch.comparison import Comparison, Difference, compare
from gpubin.launch.interface import Launch, LaunchError, Origin
from gpubin.launch.runner import dry_run, run

__all__ = ["Binding", "Comparison", "Difference", "InOut", "Launch", "LaunchError", "Origin", "Out"]
__all__ += ["bind", "compare", "dry_run", "run"]
