"""On a server's PYTHONPATH, adds the echo route in whichever of its processes build the app."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType


class AppLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        from benchmarks.serving.peers.echo import with_echo

        vars(module)["create_app"] = with_echo(module.create_app)


class AppFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, _: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "attnd.api.app" else None
        if spec and spec.origin:
            spec.loader = AppLoader(name, spec.origin)
        return spec


def run_hidden() -> None:
    """Python runs only the first sitecustomize on its path, and the system may have one too."""
    others = [folder for folder in sys.path if Path(folder).resolve() != Path(__file__).resolve().parent]
    if (spec := PathFinder.find_spec("sitecustomize", others)) and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


sys.meta_path.insert(0, AppFinder())
run_hidden()
