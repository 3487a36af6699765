"""The folder of a saved `ServerCache`: files named by their checksums, and a manifest that names the first.

A save adds its files beside those of the save before, and then replaces the manifest. So a save that fails
leaves the earlier one whole.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from attnd.client import InvalidRequest

FORMAT, VERSION = "attnd-transformers-cache", 1
MANIFEST = "attnd-cache.json"

_PART = "attnd-cache.part"
_CHECKSUM = re.compile("[0-9a-f]{64}")


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def damaged(self, reason: str) -> InvalidRequest:
        return InvalidRequest(f"the saved cache in {self.path} is damaged: {reason}")

    def root(self) -> object:
        """The checksum that the manifest names. The version is checked before all else."""
        try:
            manifest = json.loads((self.path / MANIFEST).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise InvalidRequest(f"{self.path} is no saved cache: it has no {MANIFEST}") from None
        except (ValueError, RecursionError):
            raise self.damaged(f"{MANIFEST} is not JSON") from None
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise self.damaged(f'the format in {MANIFEST} must be "{FORMAT}"')
        if type(version := manifest.get("version")) is not int or version < 1:
            raise self.damaged(f"the version in {MANIFEST} must be a positive integer")
        if version > VERSION:
            raise InvalidRequest(
                f"the saved cache in {self.path} has version {version}, but this attnd reads only up to "
                f"version {VERSION}: upgrade attnd"
            )
        return manifest.get("state")

    def verified(self, checksum: object) -> Path:
        """The file of that checksum."""
        if not (isinstance(checksum, str) and _CHECKSUM.fullmatch(checksum)):
            raise self.damaged(f"{checksum!r:.80} is not a checksum")
        if not (file := self._file(checksum)).is_file():
            raise self.damaged(f"{file.name} is missing")
        if _checksum(file) != checksum:
            raise self.damaged(f"{file.name} does not match its checksum")
        return file

    def prepare(self) -> None:
        """Refuses to write over a manifest that is newer, or that may be another program's."""
        if (self.path / MANIFEST).exists():
            self.root()
        self.path.mkdir(parents=True, exist_ok=True)

    def add(self, write: Callable[[Path], object]) -> str:
        """Stores the file that `write` makes, and returns its checksum."""
        part = self._written(write)
        part.replace(self._file(checksum := _checksum(part)))
        return checksum

    def commit(self, root: str, others: Iterable[str]) -> None:
        """Makes `root` the saved state, and removes the files of earlier saves."""
        text = json.dumps({"format": FORMAT, "version": VERSION, "state": root}) + "\n"
        self._written(lambda part: part.write_text(text)).replace(self.path / MANIFEST)
        kept = {root, *others}
        for file in self.path.glob("attnd-*.safetensors"):
            checksum = file.stem.removeprefix("attnd-")
            if _CHECKSUM.fullmatch(checksum) and checksum not in kept:
                file.unlink()

    def _written(self, write: Callable[[Path], object]) -> Path:
        write(part := self.path / _PART)
        with part.open("r+b") as file:
            os.fsync(file.fileno())
        return part

    def _file(self, checksum: str) -> Path:
        return self.path / f"attnd-{checksum}.safetensors"


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
