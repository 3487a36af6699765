"""Claims --state-dir for this server, before the engine opens anything in it.

The manifest is a file apart from the index, since even reading a database may write to it, and a folder of
a newer version must be left as it is.
"""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path

from attnd.errors import StartupError, shown

MANIFEST = "attnd-state.json"
FORMAT, VERSION = "attnd-state", 1


@contextlib.contextmanager
def claimed(folder: Path, replica: str | None, default_replica: str) -> Iterator[str]:
    """Gives the replica that the folder belongs to. A new folder takes `replica`, or the default."""
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not (folder / MANIFEST).exists():
                _write_manifest(folder, replica or default_replica)
                os.fsync(handle)
            owner = _read_owner(folder / MANIFEST)
        except BlockingIOError:
            raise StartupError(f"--state-dir {folder} is held by another server: give each its own") from None
        except OSError as error:
            raise StartupError(f"--state-dir {folder} cannot be used: {error}") from None
        if replica not in (None, owner):
            raise StartupError(
                f"--replica is {replica}, but --state-dir {folder} belongs to {shown(owner)}, which its "
                "caches' ids begin with: use that name, or another folder"
            )
        yield owner


def _write_manifest(folder: Path, replica: str) -> None:
    partial = folder / f"{MANIFEST}.part"
    partial.touch(0o600)
    with partial.open("w") as file:
        print(json.dumps({"format": FORMAT, "version": VERSION, "replica": replica}), file=file, flush=True)
        os.fsync(file)
    partial.replace(folder / MANIFEST)


def _read_owner(path: Path) -> str:
    with contextlib.suppress(ValueError):
        match json.loads(path.read_bytes()):
            case {"version": int(version)} if version > VERSION:
                raise StartupError(
                    f"--state-dir {path.parent} has version {version}, which is newer than this server reads "
                    f"(up to {VERSION}): start a newer attnd, or give another folder"
                )
            case {"format": "attnd-state", "version": 1, "replica": str(owner)}:
                return owner
    raise StartupError(
        f"{path} is damaged: delete it, and start with the --replica that the folder had, "
        "which loses no cache"
    )
