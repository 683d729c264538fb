"""A kernel with a parameter of every kind, and arguments that fit it."""

import numpy as np

from gpubin.launch import Out

TYPES = """
struct Small { char tag; short count; };
struct Mixed { char tag; double scale; int shape[3]; Small inner; };
"""
PARAMS = "char c, float* out, short s, Mixed m, float f, double d, Small small, bool flag, const int* in, long long n"
SOURCE = f"""{TYPES}
extern "C" __global__ void mixed({PARAMS}) {{ *out = c + s + m.scale + f + d + small.count + flag + *in + n; }}
extern "C" __global__ void nothing() {{}}
"""
SMALL = np.dtype([("tag", "i1"), ("count", "i2")], align=True)
MIXED = np.dtype([("tag", "i1"), ("scale", "f8"), ("shape", "i4", 3), ("inner", SMALL)], align=True)


def numpy_arguments():
    mixed = np.full(MIXED.itemsize, 0xFF, np.uint8).view(MIXED)  # with dirty padding
    mixed["tag"], mixed["scale"], mixed["shape"], mixed["inner"]["tag"], mixed["inner"]["count"] = (
        7,
        0.1,
        (1, 2, 3),
        9,
        513,
    )
    small = np.array((5, -2), SMALL)[()]
    head = [np.int8(-3), Out(np.zeros(4, "f4")), np.int16(-300), mixed[0], np.float32(2.5), np.float64(-1e100)]
    return [*head, small, np.True_, np.zeros(4, "i4"), np.int64(-(1 << 40))]
