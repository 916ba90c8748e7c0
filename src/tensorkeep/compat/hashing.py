"""The C function behind the xxhash package, which has no public way to it."""

import ctypes

from xxhash import _xxhash  # type: ignore[attr-defined]


def xxh3_128_address() -> int | None:
    """`None` where the package does not export it. The first name picks the widest instructions that the CPU has."""
    library = ctypes.CDLL(_xxhash.__file__)
    found = (getattr(library, name, None) for name in ("XXH3_128bits_dispatch", "XXH3_128bits"))
    return next((ctypes.cast(function, ctypes.c_void_p).value for function in found if function), None)
