"""Compiles a kernel ahead of its launch, with no specialisation on the values of its arguments."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.runtime.cache import get_cache_manager

from attnd_kernels.backends.gpu import triton_compat

log = logging.getLogger(__name__)

INTERPRETED: bool = triton.knobs.runtime.interpret
PREBUILT = "ATTND_PREBUILT_KERNELS"  # the variable that names a folder written by `attnd_kernels.prebuild`
# A launch may ask for more than this only if the kernel needs more, since only then does Triton opt in.
DEFAULT_SHARED_BYTES = 48 << 10

_driver_lock = Lock()  # Triton builds its driver and launchers on first use, unguarded


class Kernel:
    """A `jit` function with its constants fixed. Its run-time arguments come first, typed by `signature`."""

    def __init__(
        self,
        function: Any,
        signature: Mapping[str, Any],
        constants: Mapping[str, Any],
        edit_ptx: Callable[[str], str] | None = None,
        /,
        **options: Any,
    ) -> None:
        """What `edit_ptx` does must follow from the other arguments, since it is no part of `cache_key`."""
        self._edit_ptx = edit_ptx
        self._function = function
        self._signature = dict(signature)
        self._constants = dict(constants)
        # Fusing `score * scale - maximum` behind our back would overflow for huge scores.
        self._options = {"enable_fp_fusion": False, **options}
        self._binary: Any = None
        self._loading = Lock()

    def build(self, capability: int) -> Any:
        """Triton's compiled kernel for, say, capability 90: a prebuilt one, if there is one. Needs no GPU."""
        source = triton_compat.GluonSource if self._function.is_gluon() else ASTSource
        signature = self._signature | dict.fromkeys(self._constants, "constexpr")
        absent = {name: None for name, kind in self._signature.items() if kind == "constexpr"}
        ast = source(self._function, signature, absent | self._constants)
        ast.hash = self.cache_key
        if (folder := prebuilt_folder(capability)) and (files := list(folder.glob(f"{self.cache_key()}.*"))):
            return CompiledKernel(ast, {file.name: str(file) for file in files}, self.cache_key())
        binary = triton.compile(ast, target=GPUTarget("cuda", capability, 32), options=self._options)
        return self._reassemble(binary, self._edit_ptx) if self._edit_ptx else binary

    def _reassemble(self, binary: Any, edit_ptx: Callable[[str], str]) -> Any:
        """The kernel with its PTX edited. That and its machine code go in Triton's cache too."""
        cache = get_cache_manager(hashlib.sha256(f"{binary.hash}, edited".encode()).hexdigest())
        ptx_name, cubin_name = f"{binary.name}.ptx", f"{binary.name}.cubin"
        files = {name: cache.get_file(name) for name in (ptx_name, cubin_name)}
        if not all(files.values()):
            ptx, target = edit_ptx(binary.asm["ptx"]), binary.metadata.target
            backend = make_backend(target)
            cubin = backend.make_cubin(ptx, {}, backend.parse_options(self._options), target.arch)
            files = {ptx_name: cache.put(ptx, ptx_name), cubin_name: cache.put(cubin, cubin_name)}
        return CompiledKernel(binary.src, binary.metadata_group | files, binary.hash)

    def prebuild(self, capability: int, root: Path) -> None:
        """Saves the machine code and its metadata where `build` finds them, if PREBUILT names `root`."""
        folder = root / build_name(capability)
        folder.mkdir(parents=True, exist_ok=True)
        for file in map(Path, self.build(capability).metadata_group.values()):
            if file.suffix in (".cubin", ".json"):
                (folder / f"{self.cache_key()}{file.suffix}").write_bytes(file.read_bytes())

    def cache_key(self) -> str:
        """The kernel's key on disk, prebuilt or in Triton's cache. It covers all the source of this package.

        Triton's own key misses the constants that a kernel reads from a module, such as `table`'s. It also
        changes with the order in which kernels that share functions are first hashed, so that a restart would
        compile them again.
        """
        function = self._function.fn
        named = function.__module__, function.__name__, self._signature, self._constants, self._options
        return hashlib.sha256(repr((named, source_digest())).encode()).hexdigest()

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
            if getattr(binary.metadata, "tensordesc_meta", None):
                triton_compat.take_encoded_descriptors(binary.run)
            no_hooks = None, None, None  # the launch's metadata, and a hook each for before and after
            self._before = binary.function, binary.packed_metadata, *no_hooks
            self._start, self._binary = binary.run, binary

    def encode(self, descriptors: Iterable[Any]) -> tuple[Any, ...]:
        """What `launch` takes in place of the loaded kernel's TMA descriptors. An absent one is None."""
        metadata = iter(self._binary.metadata.tensordesc_meta)
        arguments: list[Any] = []
        for descriptor in descriptors:
            arguments += triton_compat.encode_descriptor(descriptor, next(metadata)) if descriptor else [None]
        return tuple(arguments)

    def launch(self, programs: int, stream: int, *arguments: Any, reserve: int = 0) -> None:
        """Each program takes at least `reserve` bytes of shared memory, so that fewer fit on an SM. That has
        no effect on a kernel that needs at most `DEFAULT_SHARED_BYTES`.
        """
        if INTERPRETED:
            self._function[(programs,)](*arguments, **self._constants)
            return
        before: tuple[Any, ...] = self._before
        if reserve and reserve > self._binary.metadata.shared > DEFAULT_SHARED_BYTES:
            function, (*sizes, _), *hooks = before
            before = function, (*sizes, reserve), *hooks
        self._start(programs, 1, 1, stream, *before, *arguments, *self._constants.values())


def current_stream(device: torch.device) -> int:
    return int(torch._C._cuda_getCurrentRawStream(device.index)) if device.type == "cuda" else 0


@cache
def source_digest(package: Path = Path(__file__).parents[2]) -> str:
    """A hash of every module in the package, which does not depend on where the package is installed."""
    files = sorted(package.rglob("*.py"))
    contents = [(file.relative_to(package).as_posix(), file.read_bytes()) for file in files]
    return hashlib.sha256(repr(contents).encode()).hexdigest()


@cache
def prebuilt_folder(capability: int) -> Path | None:
    if not (root := os.environ.get(PREBUILT)):
        return None
    if (folder := Path(root) / build_name(capability)).is_dir():
        return folder
    wanted = f"sm_{capability}, Triton {triton.__version__} and this version of attnd"
    log.warning("%s is %s, which has no kernels for %s: they are compiled instead", PREBUILT, root, wanted)
    return None


def build_name(capability: int) -> str:
    """Names all that a compiled kernel depends on, besides its variant."""
    return f"sm_{capability}-triton-{triton.__version__}-{source_digest()[:16]}"
