"""A program that prints what libcuda says, as JSON. It runs in a process of its own, and imports nothing of gpubin."""

import ctypes
import json
import sys

_CAPABILITY_ATTRIBUTES = 75, 76


def _ask(cuda: ctypes.CDLL, function: str, *arguments: int) -> int:
    answer = ctypes.c_int()
    if status := cuda[function](ctypes.byref(answer), *arguments):
        sys.exit(f"{function} returned {status}")
    return answer.value


def main() -> None:
    cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    status, devices = cuda.cuInit(0), []
    for index in range(0 if status else _ask(cuda, "cuDeviceGetCount")):
        device, name = _ask(cuda, "cuDeviceGet", index), ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, len(name), device)
        major, minor = (_ask(cuda, "cuDeviceGetAttribute", part, device) for part in _CAPABILITY_ATTRIBUTES)
        devices.append([name.value.decode(errors="replace"), f"{major}.{minor}"])
    sys.stdout.write(json.dumps({"status": status, "version": _ask(cuda, "cuDriverGetVersion"), "devices": devices}))


if __name__ == "__main__":
    main()
