"""Keeps a codec's freed memory from one body to the next. Faulting it in afresh takes as long as parsing."""

import ctypes
import platform

KEPT_BYTES = 256 << 20
IDLE_SECONDS = 1.0  # after which it goes back to the system

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # of glibc's `mallopt`


class WarmHeap:
    """It does nothing with another C library."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
        if self._libc:
            self._libc.mallopt(_MMAP_MAX, 0)
            self._libc.mallopt(_TRIM_THRESHOLD, KEPT_BYTES)

    def cool(self) -> None:
        if self._libc:
            self._libc.malloc_trim(0)
