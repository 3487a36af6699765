"""Compiles a kernel ahead of its launch, with no specialisation on the values of its arguments."""

import hashlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

INTERPRETED: bool = triton.knobs.runtime.interpret

_driver_lock = Lock()  # Triton builds its driver and launchers on first use, unguarded


class Kernel:
    """A `jit` function with its constants fixed. Its run-time arguments come first, typed by `signature`."""

    def __init__(
        self, function: Any, signature: Mapping[str, Any], constants: Mapping[str, Any], **options: Any
    ) -> None:
        self._function = function
        self._signature = dict(signature)
        self._constants = dict(constants)
        # Fusing `score * scale - maximum` behind our back would overflow for huge scores.
        self._options = {"enable_fp_fusion": False, **options}
        self._binary: Any = None
        self._loading = Lock()

    def build(self, capability: int) -> Any:
        """Triton's compiled kernel for, say, capability 90. Needs no GPU."""
        source = GluonASTSource if self._function.is_gluon() else ASTSource
        signature = self._signature | dict.fromkeys(self._constants, "constexpr")
        absent = {name: None for name, kind in self._signature.items() if kind == "constexpr"}
        ast = source(self._function, signature, absent | self._constants)
        ast.hash = self.cache_key
        return triton.compile(ast, target=GPUTarget("cuda", capability, 32), options=self._options)

    def cache_key(self) -> str:
        """The kernel's key in Triton's cache on disk. It covers all the source of this package.

        Triton's own key misses the constants that a kernel reads from a module, such as `table`'s. It also
        changes with the order in which kernels that share functions are first hashed, so that a restart would
        compile them again.
        """
        function = self._function.fn
        named = function.__module__, function.__name__, self._signature, self._constants, source_digest()
        return hashlib.sha256(repr(named).encode()).hexdigest()

    def load(self, device: torch.device) -> None:
        if INTERPRETED or self._binary:
            return
        with self._loading:
            if self._binary:
                return
            major, minor = torch.cuda.get_device_capability(device)
            binary = self.build(10 * major + minor)
            with _driver_lock, torch.cuda.device(device):
                torch.cuda.current_stream().query()  # gives a new thread its CUDA context
                binary._init_handles()
            # Triton's launcher, less its wrapper, which is for scratch memory and hooks that we do not use.
            launcher, no_scratch, no_hooks = binary.run, (None, None), (None, None, None)
            assert not (launcher.global_scratch_size or launcher.profile_scratch_size)
            flags = launcher.launch_cooperative_grid, launcher.launch_pdl
            self._before = binary.function, *flags, *no_scratch, binary.packed_metadata, *no_hooks
            self._start, self._binary = launcher.launch, binary

    def launch(self, programs: int, stream: int, *arguments: Any) -> None:
        if INTERPRETED:
            self._function[(programs,)](*arguments, **self._constants)
            return
        self._start(programs, 1, 1, stream, *self._before, *arguments, *self._constants.values())


def current_stream(device: torch.device) -> int:
    return int(torch._C._cuda_getCurrentRawStream(device.index)) if device.type == "cuda" else 0


@cache
def source_digest(package: Path = Path(__file__).parents[2]) -> str:
    """A hash of every module in the package, which does not depend on where the package is installed."""
    files = sorted(package.rglob("*.py"))
    contents = [(file.relative_to(package).as_posix(), file.read_bytes()) for file in files]
    return hashlib.sha256(repr(contents).encode()).hexdigest()


def _mend_interpreter() -> None:
    """Triton 3.6 interprets a loop's bound as `int(array)`, which NumPy 2.4 refuses for one element."""
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch


if INTERPRETED:
    _mend_interpreter()
