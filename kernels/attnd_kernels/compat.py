"""The released names of this package that have since moved or changed."""

from attnd_kernels.import_aliases import Moved

MOVED: dict[str, Moved] = {}
