"""Old import paths of the Python client, the Transformers integration and the commands."""

from attnd_kernels.import_aliases import Moved

MOVED: dict[str, Moved] = {}
