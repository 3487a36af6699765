"""What the tests that use NVIDIA's client share."""

import contextlib

import ml_dtypes
import numpy as np
import pytest
import torch

from tests.service.harness import assert_near, expected

http = pytest.importorskip("tritonclient.http")
utils = pytest.importorskip("tritonclient.utils")

MODEL = "attention"


def connect(server):
    return http.InferenceServerClient(f"127.0.0.1:{server.port}", network_timeout=180)


def as_array(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.contiguous().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.contiguous().numpy()


def as_tensor(array):
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16).copy()).view(torch.bfloat16)
    return torch.from_numpy(array.copy())


def described(name, tensor):
    return http.InferInput(name, list(tensor.shape), utils.np_to_triton_dtype(as_array(tensor).dtype))


def inputs_of(tensors, as_json=()):
    return [
        described(name, tensor).set_data_from_numpy(as_array(tensor), binary_data=name not in as_json)
        for name, tensor in tensors.items()
    ]


def assert_right(result, tensors, **keywords):
    out = as_tensor(result.as_numpy("out"))
    assert out.dtype == tensors["q"].dtype
    assert_near(out, expected(tensors, **keywords))


@contextlib.contextmanager
def refused(status, *fragments):
    with pytest.raises(utils.InferenceServerException) as raised:
        yield
    assert raised.value.status() == str(status), raised.value
    for fragment in fragments:
        assert fragment in raised.value.message()
