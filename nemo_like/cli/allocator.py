"""Makes the C library keep freed memory for the next batch."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, and every step then faults its pages in again.

    That is about a seventh of a training step on a processor.

    The setting holds for the whole process, so the command makes it and the library does not.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        # The arenas of other threads hand memory back whatever is set.
        libc.mallopt(_M_ARENA_MAX, 1)
