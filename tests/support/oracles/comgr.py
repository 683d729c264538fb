"""Which code object AMD's comgr picks from a bundle, asked as HIP's `hip_fatbin.cpp` asks it.

comgr brings its own LLVM, which must not meet the one of a Vulkan driver, so it runs in a process of its own.
"""

import ctypes
import json
import subprocess
import sys
from ctypes import byref, c_char_p, c_size_t, c_uint64

EXECUTABLE, FATBIN, OBJ_BUNDLE, UNBUNDLE = 0x8, 0x10, 0x14, 0x12
TRIPLE = "amdgcn-amd-amdhsa--"


def picks(library, questions):
    """For each (bundle, device): the bytes of the chosen code object, or None."""
    asked = json.dumps([(bundle.hex(), device) for bundle, device in questions])
    done = subprocess.run([sys.executable, "-P", __file__, library], input=asked, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return [bytes.fromhex(answer) or None for answer in json.loads(done.stdout)]


class _Query(ctypes.Structure):
    _fields_ = (("isa", c_char_p), ("size", c_size_t), ("offset", c_uint64))


def _made(create, *arguments):
    handle = c_uint64()
    assert create(*arguments, byref(handle)) == 0
    return handle


def _data(comgr, kind, content):
    data = _made(comgr.amd_comgr_create_data, kind)
    assert comgr.amd_comgr_set_data(data, c_size_t(len(content)), content) == 0
    return data


def _look_up(comgr, bundle, device):
    # HIP always asks for SPIR-V too, so comgr reads on after a match.
    queries = (_Query * 2)(_Query((TRIPLE + device).encode()), _Query(b"spirv64-amd-amdhsa--amdgcnspirv"))
    query = queries[0]
    # A bundle does not store its size, so HIP hands over one page.
    page = _data(comgr, FATBIN, bundle[:4096].ljust(4096, b"\0"))
    failed = comgr.amd_comgr_lookup_code_object(page, queries, c_size_t(2))
    return b"" if failed else bundle[query.offset : query.offset + query.size]


def _unbundle(comgr, bundle, device):
    given, results = (_made(comgr.amd_comgr_create_data_set) for _ in range(2))
    data, action = _data(comgr, OBJ_BUNDLE, bundle), _made(comgr.amd_comgr_create_action_info)
    wanted = (c_char_p * 1)(f"hipv4-{TRIPLE}{device}".encode())
    assert comgr.amd_comgr_set_data_name(data, b"hipfatbin") == 0
    assert comgr.amd_comgr_data_set_add(given, data) == 0
    assert comgr.amd_comgr_action_info_set_bundle_entry_ids(action, wanted, c_size_t(1)) == 0
    if comgr.amd_comgr_do_action(UNBUNDLE, action, given, results):
        return b""
    found, size = _made(comgr.amd_comgr_action_data_get_data, results, EXECUTABLE, c_size_t(0)), c_size_t()
    assert comgr.amd_comgr_get_data(found, byref(size), None) == 0
    content = ctypes.create_string_buffer(size.value)
    comgr.amd_comgr_get_data(found, byref(size), content)
    return content.raw


if __name__ == "__main__":
    loaded = ctypes.CDLL(sys.argv[1])
    bundles = [(bytes.fromhex(bundle), device) for bundle, device in json.load(sys.stdin)]
    answers = [(_unbundle if data.startswith(b"CCOB") else _look_up)(loaded, data, device) for data, device in bundles]
    json.dump([answer.hex() for answer in answers], sys.stdout)
