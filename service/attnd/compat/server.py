"""Old import paths of the server's processes."""

from attnd_kernels.import_aliases import Moved

MOVED: dict[str, Moved] = {}
