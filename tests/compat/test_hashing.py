import ctypes

import xxhash

from tensorkeep.compat.hashing import xxh3_128_address


class Checksum(ctypes.Structure):
    _fields_ = [("low", ctypes.c_uint64), ("high", ctypes.c_uint64)]


def test_xxhash_exports_the_function_behind_its_checksum():
    found = ctypes.CFUNCTYPE(Checksum, ctypes.c_char_p, ctypes.c_size_t)(xxh3_128_address())(b"tensor", 6)
    assert found.high << 64 | found.low == xxhash.xxh3_128_intdigest(b"tensor")
