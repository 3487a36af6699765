"""Holds this tree to the snapshot of the release. docs/compatibility.md says what is promised."""

from importlib import import_module
from importlib.util import find_spec
from itertools import takewhile

import pytest

from tests.compat import surface
from tests.compat.merged_away import MERGED_AWAY, MERGED_AWAY_MEMBERS

MODULES, PYTHON = surface.load("modules"), surface.load("python")
PUBLIC = [subject for subject in PYTHON if subject.partition(":")[2].isidentifier()]


def breaks(released, current):
    """What a program written for `released` would miss in `current`."""
    return [
        f"{subject}: was {facts}, is {current.get(subject, 'gone')}"
        for subject, facts in released.items()
        if subject not in current or not is_kept(subject, facts, current[subject])
    ]


def is_kept(subject, old, new):
    if subject.endswith("()"):
        return takes_the_same_calls(old, new)
    if subject.endswith(" requires"):
        return set(new) <= set(old)
    return set(old) <= set(new)


def takes_the_same_calls(old, new):
    """New parameters must be optional, and stand after the old positional ones.

    A parameter that was required may gain a default.
    """
    new = [name if (name := parameter.partition("=")[0]) in old else parameter for parameter in new]
    positional = list(takewhile(lambda parameter: parameter[0] != "*", old))
    optional = all("=" in parameter or parameter[0] == "*" for parameter in set(new) - set(old))
    return new[: len(positional)] == positional and set(old) <= set(new) and optional


def assert_kept(released, current):
    found = breaks(released, current)
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("subject", "old", "new", "kept"),
    [
        ("f()", ["a", "b=1"], ["a", "b=1", "c=2", "*", "d=3"], True),
        ("f()", ["*", "a=1", "b=2"], ["*", "b=2", "a=1"], True),
        ("f()", ["a", "b=1"], ["a", "c=2", "b=1"], False),
        ("f()", ["a", "b=1"], ["a", "b=2"], False),
        ("f()", ["a", "b=1"], ["a", "*", "b=1"], False),
        ("f()", ["a"], ["a", "/"], False),
        ("f()", ["a"], ["b"], False),
        ("f()", ["a"], ["a=1"], True),
        ("f()", ["a=1"], ["a"], False),
        ("f()", ["a"], ["a", "*", "b"], False),
        ("f()", ["*", "a=1"], ["*", "b=1"], False),
        ("route statuses", ["200"], ["200", "404"], True),
        ("route statuses", ["200", "404"], ["200"], False),
        ("route requires", ["a", "b"], ["a"], True),
        ("route requires", ["a"], ["a", "b"], False),
    ],
)
def test_only_additions_pass(subject, old, new, kept):
    assert (not breaks({subject: old}, {subject: new})) == kept
    assert breaks({subject: old}, {})


@pytest.mark.parametrize("package", ["attnd", "attnd_kernels"])
def test_every_module_imports_with_its_classes_and_functions(package):
    missing = []
    for name, defined in MODULES.items():
        if name.partition(".")[0] != package:
            continue
        if not find_spec(name):
            missing.append(name)
        elif not name.endswith(".__main__"):  # which would run the command
            module, wanted = import_module(name), set(defined) - set(MERGED_AWAY.get(name, ()))
            missing += [f"{name}:{old}" for old in sorted(wanted) if not callable(getattr(module, old, None))]
    assert not missing, "\n".join(missing)


def test_only_private_names_are_merged_away():
    # A public name may be exported far from the module that defines it.
    public = {*PUBLIC, *(home for homes in surface.load("homes").values() for home in homes)}
    for module, names in MERGED_AWAY.items():
        assert set(names) <= set(MODULES[module]), f"{module} never defined some of {names}"
        assert not public & {f"{module}:{name}" for name in names}


def test_public_names_keep_their_members_and_signatures():
    current = {subject: facts for name in PUBLIC for subject, facts in surface.describe_name(name).items()}
    kept = {
        name: facts for name, facts in PYTHON.items() if name.removesuffix("()") not in MERGED_AWAY_MEMBERS
    }
    assert_kept(kept, current)


def test_commands_keep_their_flags_defaults_and_variables():
    assert_kept(surface.load("commands"), surface.describe_commands())


@pytest.fixture(scope="module")
def served():
    return surface.describe_server()


@pytest.mark.parametrize("table", ["http", "metrics", "logs", "stored"])
def test_a_server_keeps(table, served):
    assert_kept(surface.load(table), served[table])
