"""Writes a file so that a reader finds the old one or the whole new one."""

import os
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

from attnd.commands.invocation import Failure


def save(path: Path, pieces: Iterable[bytes | memoryview]) -> None:
    try:
        if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
            with path.open("wb") as stream:
                stream.writelines(pieces)
        else:
            _replace(path.resolve(), pieces)
    except OSError as error:
        raise Failure(f"cannot write {path}: {error.strerror}") from None


def _replace(path: Path, pieces: Iterable[bytes | memoryview]) -> None:
    draft = path.with_name(f".attnd-{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
