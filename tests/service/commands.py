"""Runs `attnd` in this process, where torch is loaded already; and makes its files."""

import contextlib
import io
import json
import signal
from typing import NamedTuple

import torch

from attnd.cli import parse_settings
from tests.service.harness import pack


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def attnd(*arguments, **environment):
    out, err, handler = io.StringIO(), io.StringIO(), signal.getsignal(signal.SIGTERM)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = parse_settings([str(argument) for argument in arguments], environment).execute()
        except SystemExit as stop:
            status = stop.code
        finally:
            signal.signal(signal.SIGTERM, handler)
    return Outcome(status, out.getvalue(), err.getvalue())


def write(path, request):
    """A request's tensors, with its options as the metadata."""
    tensors = {name: value for name, value in request.items() if torch.is_tensor(value)}
    options = {name: value for name, value in request.items() if name not in tensors and value is not None}
    texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in options.items()}
    path.write_bytes(pack(tensors, **texts))
    return path


def assert_refused(outcome, *fragments):
    assert (outcome.status, outcome.out) == (2, ""), outcome
    message = outcome.err.splitlines()[-1]
    assert message.startswith("attnd ") and len(message) < 500
    for fragment in fragments:
        assert fragment in message
