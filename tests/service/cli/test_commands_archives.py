"""`attnd run` and `attnd check` on the files of `numpy.savez` and `torch.save`."""

import io
import os
import zipfile

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import attnd_kernels
from tests.service.commands import assert_refused, attnd
from tests.service.harness import random_qkv

QKV = random_qkv(6)
ARRAYS = {name: tensor.numpy() for name, tensor in QKV.items()}
WINDOW = '{"type": "chunked", "size": 2, "align": "top_left"}'
OPTIONS = {"mask": WINDOW, "scale": 0.3, "q_lens": [4], "return_lse": True}


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def npz(*unnamed, save=np.savez, **members):
    save(file := io.BytesIO(), *unnamed, **members)
    return file.getvalue()


def pt(members, **settings):
    torch.save(members, file := io.BytesIO(), **settings)
    return file.getvalue()


def zipped(name, content):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, content)
    return file.getvalue()


def from_a_gpu(content):
    """A pickle names each tensor's device as a string."""
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:7"))
    assert b"cuda:7" in file.getvalue()
    return file.getvalue()


def each(change, tensors=QKV):
    return {name: change(tensor) for name, tensor in tensors.items()}


FILES = {
    "npz": npz(**ARRAYS, **OPTIONS),
    "compressed": npz(save=np.savez_compressed, **ARRAYS, **OPTIONS),
    "big-endian columns": npz(**each(lambda a: np.asfortranarray(a, ">f4"), ARRAYS), **OPTIONS),
    "torch": pt(QKV | OPTIONS | {"bias_values": None, "softcap": None}),
    "options as tensors": pt(
        QKV | OPTIONS | {"q_lens": torch.tensor([4]), "scale": torch.tensor(0.3, dtype=torch.float64)}
    ),
    "a mask as a dict": pt(QKV | OPTIONS | {"mask": {"type": "chunked", "size": 2, "align": "top_left"}}),
    "views with gradients": pt(each(lambda t: torch.nn.Parameter(t.mT.contiguous().mT)) | OPTIONS),
    "from a GPU": from_a_gpu(pt(QKV | OPTIONS)),
    "before torch 1.6": pt(QKV | OPTIONS, _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize("name", FILES)
def test_a_saved_file_gives_the_result_of_its_tensors(tmp_path, name):
    (tmp_path / "in").write_bytes(FILES[name])
    assert attnd("run", "in", "-o", "out", "--device", "cpu").status == 0
    came, (out, lse) = load_file("out"), attnd_kernels.attention(**QKV, **OPTIONS)
    torch.testing.assert_close((came["out"], came["lse"]), (out, lse), atol=1e-6, rtol=0)
    (tmp_path / "mine.npz").write_bytes(npz(out=out.numpy(), lse=lse.numpy()))
    assert attnd("check", "in", "mine.npz").status == 0
    assert attnd("check", "in", "mine.npz", "--scale", 1).status == 1


def test_a_kernels_bug_is_named_from_one_bfloat16_file(tmp_path):
    q, k, v = (torch.randn(1, n, 4, 32, generator=torch.manual_seed(n)).bfloat16() for n in (8, 20, 20))
    views = (tensor.transpose(1, 2) for tensor in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(*views, is_causal=True).transpose(1, 2)
    torch.save({"q": q, "k": k, "v": v, "out": out, "layout": "bshd"}, "dump.pt")
    assert attnd("check", "dump.pt", "--mask", "t").status == 0
    assert "the alignment is top-left" in attnd("check", "dump.pt", "--mask", "b").out


@pytest.mark.parametrize(
    ("content", "fragment"),
    [
        (pt(QKV | {"mask": MakesAFolder()}), "without running code"),
        (pt(QKV | {"mask": MakesAFolder()}, _use_new_zipfile_serialization=False), "without running code"),
        (npz(**ARRAYS, mask=MakesAFolder()), '"mask" is a pickle'),
        (pt(ARRAYS), "it holds numpy."),
        (pt(tuple(QKV.values())), "holds a tuple, but must hold a dict"),
        (pt(QKV["q"]), "holds a Tensor, but must hold a dict"),
        (pt(QKV | {"q": [[1.0]]}), "q is a list, but must be a tensor"),
        (pt(QKV | {"q": QKV["q"].to(torch.float8_e5m2)}), "q has dtype torch.float8_e5m2"),
        (pt(QKV | {"q": QKV["q"].to_sparse()}), "must be dense"),
        (pt(QKV | {"mask": torch.ones(6, 6)}), "save it as mask_values"),
        (pt(QKV | {"scale": torch.float16}), "scale holds a dtype"),
        (pt(QKV | {"is_causal": True}), "use mask"),
        (pt(QKV)[:-40], "damaged or cut short"),
        (npz(**ARRAYS)[:-40], "damaged or cut short"),
        (npz(*ARRAYS.values()), "its arrays have no names"),
        (npz(**ARRAYS, o=ARRAYS["q"]), "use out"),
        (npz(**each(lambda a: a.astype(ml_dtypes.bfloat16), ARRAYS)), "cannot hold bfloat16"),
        (npz(**ARRAYS | {"q": "text"}), "q has dtype <U4"),
        (npz(ARRAYS["q"], save=np.save), "a .npy file, but must be"),
        (zipped("in.json", "{}"), "unpack it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_and_runs_no_code(tmp_path, content, fragment):
    (tmp_path / "bad").write_bytes(content)
    assert_refused(attnd("run", "bad", "-o", "out"), "bad: ", fragment)
    assert_refused(attnd("check", "bad"), fragment)
    assert os.listdir() == ["bad"]
