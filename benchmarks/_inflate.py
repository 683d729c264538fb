"""The floor for reading a wheel: inflate these members on two threads, check them, and keep nothing.

Usage: python _inflate.py zlib|zlib-ng WHEEL MEMBER...
"""

import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor


def inflate(name):
    with zipfile.ZipFile(sys.argv[2]) as wheel, wheel.open(name) as member:
        while member.read(1 << 20):
            pass


if __name__ == "__main__":
    if sys.argv[1] == "zlib-ng":
        from zlib_ng import zlib_ng

        zipfile.zlib, zipfile.crc32 = zlib_ng, zlib_ng.crc32
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(inflate, sys.argv[3:]))
