"""Makes a model's forward pass all or nothing for a cache on the server.

Transformers tells a cache neither that a pass has ended nor that it has failed, and a pass may fail anywhere:
between two layers, or in the head after the last. So the call of the model itself is wrapped.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel

Rollback = Callable[[], None]


class Transactional:
    """A cache that goes back to its checkpoint if the model that it was passed to raises."""

    _is_in_step = False  # a model passes its cache on to the models inside it

    def _checkpoint(self) -> Rollback:
        raise NotImplementedError


@functools.cache
def install() -> None:
    PreTrainedModel.__call__ = _call_model  # type: ignore[method-assign]


def _call_model(model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
    call = super(PreTrainedModel, model).__call__
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, Transactional) and not argument._is_in_step:
            return _step(argument, call, args, kwargs)
    return call(*args, **kwargs)


def _run_step(cache: Transactional, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    roll_back = cache._checkpoint()
    try:
        cache._is_in_step = True
        return call(*args, **kwargs)
    except BaseException:  # KeyboardInterrupt too
        roll_back()
        raise
    finally:
        cache._is_in_step = False


_step = torch.compiler.disable(_run_step, recursive=False)  # the model inside is still compiled
