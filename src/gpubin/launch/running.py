"""`run`: one kernel, once."""

from collections.abc import Iterable, Sequence

from msgspec import structs

from gpubin.errors import UsageError
from gpubin.io.output import StrPath, refuse_inputs, refuse_replacing
from gpubin.io.units import counted
from gpubin.launch import guards, saved
from gpubin.launch.arguments import Argument, as_list, fingerprint, memories
from gpubin.launch.interface import Launch, Origin
from gpubin.launch.sides import Runnable, prepare


def check_writable(kernel: str, arguments: Sequence[Argument]) -> None:
    for index, memory in memories(arguments).items():
        if memory.is_output and not memory.view.flags.writeable:
            raise UsageError(f"{kernel}: argument {index} is an output, but the array is read-only")


def run(kernel: Runnable, args: Iterable[object], *, save: StrPath | None = None, force: bool = False) -> Origin:
    """Launch a kernel, and store its results in the `Out` and `InOut` arrays. An `Out` starts as zeros.

    With `save`, the kernel is also run as `compare` runs it, and those results are written to that file.
    """
    if save is not None:
        refuse_inputs(save, [kernel.code] if isinstance(kernel, Launch) and not isinstance(kernel.code, bytes) else [])
        refuse_replacing(save, "file of results", saved.is_saved, force=force)
    given = as_list(args)
    prepared = prepare(kernel, given, guarded=False)
    arrays = memories(prepared.arguments)
    check_writable(prepared.origin.kernel, prepared.arguments)
    if save is not None:
        saved.write(save, guards.observe(prepare(kernel, given, guarded=True)), fingerprint(prepared.arguments))
    buffers, strays = guards.attempt(prepared, 0, zero=True)
    warnings = list(prepared.origin.warnings)
    for index, memory in arrays.items():
        if memory.is_output:
            memory.view[...] = guards.elements(memory, buffers[index])
        count, first = guards.stray_summary(strays[index])
        if count:
            where = "outside the elements of" if memory.is_output else "in or around the input in"
            warnings.append(f"the kernel changed {counted(count, 'byte')} {where} argument {index}, from byte {first}")
    return structs.replace(prepared.origin, warnings=tuple(warnings))
