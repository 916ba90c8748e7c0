"""How many files the process may have open."""

import math
import sys
from contextlib import suppress


def limit(wanted: float = math.inf) -> int:
    """If the limit is below `wanted`, the process first asks for all that it can get."""
    if sys.platform == "win32":
        return 8192
    import resource

    now, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if now < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
