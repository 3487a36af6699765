"""Keeps released import paths working after a module has moved or a name has changed.

Nothing is imported until a program asks for an old name. docs/compatibility.md says what is promised.
"""

import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from pkgutil import resolve_name
from types import ModuleType
from typing import Any


class Moved:
    """Where the names of one released module are now.

    `homes` are the modules to search, in order. `renamed` maps an old name to its new one, which is either a
    name to search for or `"module:name"`. A module that only renamed things in place needs no homes.
    """

    def __init__(self, *homes: str, **renamed: str) -> None:
        self.homes, self.renamed = homes, renamed

    def find(self, module: ModuleType, name: str) -> Any:
        new_name = self.renamed.get(name, name)
        if ":" in new_name:
            return resolve_name(new_name)
        if new_name in vars(module):
            return vars(module)[new_name]
        if not name.startswith("__"):  # or the module would take its home's `__path__`
            for home in map(import_module, self.homes):
                if hasattr(home, new_name):
                    return getattr(home, new_name)
        elif name == "__all__":  # for `from module import *`
            homes = module, *map(import_module, self.homes)
            return [n for home in homes for n in vars(home) if not n.startswith("_")] + [*self.renamed]
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")


def install(table: Mapping[str, Moved]) -> None:
    """`table` is keyed by the released modules' names. Call it before any of them is imported."""
    sys.meta_path.insert(0, _AliasFinder(table))


class _AliasFinder:
    def __init__(self, table: Mapping[str, Moved]) -> None:
        self._table = table

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name not in self._table:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.loader is None:  # gone, or only a leftover folder of bytecode
            is_package = any(other.startswith(f"{name}.") for other in self._table)
            spec = ModuleSpec(name, None, is_package=is_package)
        spec.loader = _AliasLoader(spec.loader, self._table[name])
        return spec


class _AliasLoader(Loader):
    """Runs the module's file, if it still has one, and then adds a `__getattr__` for the old names."""

    def __init__(self, source: Loader | None, moved: Moved) -> None:
        self._source, self._moved = source, moved

    def exec_module(self, module: ModuleType) -> None:
        if self._source:
            self._source.exec_module(module)
        vars(module)["__getattr__"] = lambda name: self._moved.find(module, name)

    def __getattr__(self, name: str) -> Any:
        """`python -m`, `inspect` and `importlib.resources` ask the loader for code and files."""
        return getattr(self._source, name)
