"""All that differs between the releases of Triton. Each release of torch brings its own."""

import inspect
from pkgutil import resolve_name
from typing import Any

import triton

VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])
# The releases under which `hopper` has run on a GPU with `encode_descriptor`. Under any other, it must first
# pass its self-test.
TRIED = (3, 6), (3, 9)

# What we take from Gluon under a name of ours: where each release from that one on has it.
_GLUON = {
    "GluonSource": {(3, 6): "_runtime:GluonASTSource"},
    "barrier": {(3, 6): "language:thread_barrier", (3, 7): "language:barrier"},
    "cp_async": {
        (3, 6): "language.nvidia.ampere.async_copy:async_copy_global_to_shared",
        (3, 8): "language.nvidia.ampere.async_copy:async_load",
    },
    "tma_load": {
        (3, 6): "language.nvidia.hopper.tma:async_copy_global_to_shared",
        (3, 8): "language.nvidia.hopper.tma:async_load",
    },
    "tma_store": {
        (3, 6): "language.nvidia.hopper.tma:async_copy_shared_to_global",
        (3, 8): "language.nvidia.hopper.tma:async_store",
    },
}


def __getattr__(name: str) -> Any:
    """Gluon is imported only on use, so that the other back ends still work if a release changes it."""
    if name not in _GLUON:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    release = max(since for since in _GLUON[name] if since <= VERSION)
    return resolve_name(f"triton.experimental.gluon.{_GLUON[name][release]}")


def take_encoded_descriptors(launcher: Any) -> None:
    """Has a kernel's launcher take the results of `encode_descriptor` in place of its TMA descriptors.

    Triton's own wrapper encodes each descriptor at every launch, which takes longer than the launch itself.
    """
    launcher.launch = inspect.getclosurevars(launcher.launch).nonlocals["launcher"]


def encode_descriptor(descriptor: Any, metadata: Any) -> list[Any]:
    """The launcher's arguments for one TMA descriptor. `metadata` is its entry in `tensordesc_meta`."""
    from triton.backends.nvidia.driver import make_tensordesc_arg

    arguments: list[Any] = make_tensordesc_arg(descriptor, metadata, *[None] * (VERSION >= (3, 8)))
    return arguments


def _mend_loop_bounds() -> None:
    """The interpreter takes a loop's bound as `int(array)`, which NumPy 2.4 refuses for one element."""
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch


def _mend_masks() -> None:
    """The interpreter broadcasts a scalar comparison in its operands' dtype, then refuses it as a mask."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat = InterpreterBuilder.create_splat

    def splat_keeping_bool(builder: Any, block_type: Any, scalar: Any) -> Any:
        if block_type.scalar.is_bool():
            scalar = TensorHandle(scalar.data.astype(bool), block_type.scalar)
        return splat(builder, block_type, scalar)

    InterpreterBuilder.create_splat = splat_keeping_bool


if triton.knobs.runtime.interpret and VERSION < (3, 7):
    _mend_loop_bounds()
if triton.knobs.runtime.interpret and VERSION == (3, 9):
    _mend_masks()
