"""Reads the files of `numpy.savez` and `torch.save`. Both may hold pickles, and neither may run code here."""

import io
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from attnd.client import InvalidRequest
from attnd.client.tensors import as_array, is_torch
from attnd.errors import ServiceError, invalid, shown, unreadable

_ZIP = b"PK\x03\x04"
_LEGACY_TORCH = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46"  # a pickle of its magic number, before torch 1.6


def recognises(content: memoryview) -> bool:
    return bytes(content[:8]).startswith((_ZIP, _LEGACY_TORCH))


def read(content: memoryview) -> dict[str, Any]:
    """The members by name. Each tensor is a NumPy array."""
    file = io.BytesIO(content)
    try:
        names = zipfile.ZipFile(file).namelist() if content[:4] == _ZIP else ["/data.pkl"]
        file.seek(0)
        if any(name.endswith("/data.pkl") for name in names):
            return _read_torch(file)
        if all(name.endswith(".npy") for name in names):
            return _read_npz(file)
    except (ServiceError, InvalidRequest, MemoryError):
        raise
    except Exception as error:  # zipfile, zlib, NumPy and torch each have their own for a damaged file
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise unreadable(
            f"the file starts as .npz or torch.save, but is damaged or cut short: {cause}"
        ) from None
    raise unreadable("the file is a zip archive, but not one from numpy.savez or torch.save: unpack it")


def _read_npz(file: io.BytesIO) -> dict[str, Any]:
    members, archive = {}, np.load(file, allow_pickle=False)
    for name in archive.files:
        if re.fullmatch(r"arr_\d+", name):
            raise invalid("its arrays have no names: save them as in numpy.savez(path, q=q, k=k, v=v)")
        try:
            array = archive[name]
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
            raise invalid(
                f"{shown(name)} is a pickle, as None and dicts are in .npz: drop it, or save its JSON text"
            ) from None
        if array.dtype.kind == "V":  # ml_dtypes' bfloat16 and float8 are saved as raw bytes
            raise invalid(f"{shown(name)} has no dtype, since .npz cannot hold bfloat16: use torch.save")
        members[name] = array
    return members


def _read_torch(file: io.BytesIO) -> dict[str, Any]:
    import torch  # only for these files, as it takes seconds

    try:
        with warnings.catch_warnings(action="ignore"):  # they suggest loading it unsafely
            saved = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        culprit = re.search(r"GLOBAL ([\w.]+)", str(error))
        raise invalid(
            f"it holds {culprit[1][:80] if culprit else 'a pickle'}, which cannot be loaded without "
            "running code: save only tensors, numbers, text, lists and dicts, in the default protocol"
        ) from None
    if not (isinstance(saved, Mapping) and all(isinstance(name, str) for name in saved)):
        raise invalid(
            f"it holds a {type(saved).__name__}, but must hold a dict by name, "
            'as in torch.save({"q": q, "k": k, "v": v}, path)'
        )
    return {
        name: as_array(name, value.detach()) if is_torch(value) else value for name, value in saved.items()
    }
