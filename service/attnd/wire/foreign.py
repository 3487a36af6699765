"""Recognises file formats that people send by mistake, so that the error can name the format."""

_KINDS = {
    b"\x1f\x8b": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"PK\x03\x04": "a zip archive, as torch.save and numpy.savez write",
    b"\x93NUMPY": "a .npy file",
    b"version ": "a Git LFS pointer",
    b"--": "a multipart form",
}


def kind_of(start: bytes) -> str | None:
    """`start` is at least the first eight bytes of the file."""
    return next((kind for magic, kind in _KINDS.items() if start.startswith(magic)), None)
