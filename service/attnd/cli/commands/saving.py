"""Writes a file atomically: a reader finds either the old file or the complete new one."""

import os
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

from attnd.cli.invocation import Failure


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
    temporary = path.with_name(f".attnd-{secrets.token_hex(8)}.part")
    try:
        with temporary.open("xb") as file:
            if path.exists():
                shutil.copymode(path, temporary)
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
