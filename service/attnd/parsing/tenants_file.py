"""Reads the file that --tenants names."""

import re
import tomllib
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from attnd.errors import StartupError, shown
from attnd.settings import Settings
from attnd.tenants import ADMIN_TENANT, DEFAULT_TENANT, MAX_TENANTS, Tenant, Tenants, digest_of

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


class _Table(BaseModel):
    """One tenant in the file. Each description completes "must be"."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    keys: list[Annotated[str, StringConstraints(pattern=r"^[!-~]+$")]] = Field(
        [], description="a list of strings, each printable ASCII with no spaces"
    )
    cache_bytes: float | None = Field(None, ge=0, le=2**62, description="a number of bytes from 0 up")
    max_caches: int | None = Field(None, ge=0, le=2**62, description="an integer from 0 up")
    queue_share: float | None = Field(None, gt=0, le=1, description="a number above 0 and at most 1")
    shared_memory: bool | None = Field(None, description="true or false")


class _Mistake(Exception):
    """Its arguments are a message, a tenant's name, and perhaps the name of one of its fields."""


def load_tenants(settings: Settings, known_names: Sequence[str] = ()) -> Tenants:
    """From the flags and --tenants. `known_names` keep their ids. Raises StartupError, with the line."""
    if settings.admin_key is not None and settings.admin_key == settings.api_key:
        raise StartupError("--admin-key is the same as --api-key, but must differ")
    text, names = "", list(known_names or (DEFAULT_TENANT.name, ADMIN_TENANT.name))
    try:
        if settings.tenants is not None:
            text = Path(settings.tenants).read_text("utf-8-sig")
        by_key = _by_key(tomllib.loads(text), settings, names)
    except OSError as error:
        problem = f"cannot read it: {error.strerror}"
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        problem = f"it is not UTF-8 (at line {line}): save it as that"
    except tomllib.TOMLDecodeError as error:
        problem = f"it is not valid TOML: {error}{_likely_cause(text, error)}"
    except _Mistake as mistake:
        problem = f"{mistake.args[0]} (at line {_line_of(text, *mistake.args[1:])})"
    else:
        by_digest = {digest_of(key.encode()): tenant for key, tenant in by_key.items()}
        tenants = Tenants(by_digest, names, settings.api_key is not None or settings.tenants is not None)
        if tenants.active():
            return tenants
        problem = 'it lists no tenant: add a table such as [search], with keys = ["..."]'
    raise StartupError(f"--tenants {settings.tenants}: {problem}")


def _by_key(document: Mapping[str, object], settings: Settings, names: list[str]) -> dict[str, Tenant]:
    """Adds new tenants to `names`."""
    flags = (settings.api_key, DEFAULT_TENANT), (settings.admin_key, ADMIN_TENANT)
    by_key = {key: tenant for key, tenant in flags if key is not None}
    for name, content in document.items():
        table, is_default = _checked(name, content), name == DEFAULT_TENANT.name
        if name not in names:
            names.append(name)
        if len(names) > MAX_TENANTS:
            raise _Mistake(f"a server takes {MAX_TENANTS - 2} tenants between two restarts", name)
        tenant = Tenant(
            name,
            names.index(name),
            None if table.cache_bytes is None else int(table.cache_bytes),
            table.max_caches,
            table.queue_share,
            is_default if table.shared_memory is None else table.shared_memory,
        )
        if is_default and settings.api_key is not None:
            by_key[settings.api_key] = tenant
        elif not table.keys:
            raise _Mistake(f"{name}.keys is missing or empty, but must list at least one key", name, "keys")
        for key in table.keys:
            if (owner := by_key.setdefault(key, tenant)) is not tenant:
                raise _Mistake(f"{name}.keys holds a key that {owner.name} has too", name, "keys")
    return by_key


def _checked(name: str, content: object) -> _Table:
    """No message shows a value, since it may be a key."""
    if not _NAME.fullmatch(name) or name == ADMIN_TENANT.name:
        rule = "1 to 64 letters, digits, hyphens and underscores, and not admin"
        raise _Mistake(f"a tenant is named {shown(name)}, but a name must be {rule}", name)
    if not isinstance(content, dict):
        raise _Mistake(f"{name} is not a table: put each tenant's fields under a line such as [search]", name)
    try:
        return _Table.model_validate(content)
    except ValidationError as error:
        field, known = str(error.errors()[0]["loc"][0]), _Table.model_fields
        if field in known:
            quotes = ", with no quotes" if field != "keys" and isinstance(content[field], str) else ""
            message = f"{name}.{field} must be {known[field].description}{quotes}"
            raise _Mistake(message, name, field) from None
        raise _Mistake(f"{name} has {shown(field)}, but may have {', '.join(known)}", name, field) from None


def _likely_cause(text: str, error: tomllib.TOMLDecodeError) -> str:
    """What pasting leaves in the line at fault. The line itself is never shown, since it may hold a key."""
    number = re.search(r"at line (\d+)", str(error))  # or it says "at end of document"
    line = text.split("\n")[int(number[1]) - 1 if number else -1].partition("#")[0]
    if line.lstrip().startswith(("```", "~~~")):
        return ": that line is a Markdown code fence, so delete it"
    if odd := next((character for character in line if not character.isascii()), None):
        called = f"U+{ord(odd):04X} {unicodedata.name(odd, '')}".rstrip()
        return f": that line holds {called}, so type it again with plain spaces and quotes"
    return ""


def _line_of(text: str, *path: str) -> int:
    """The line that names a tenant, or its field after that. `tomllib` keeps no positions."""
    position = 0
    for name in path:
        as_key = re.compile(rf"""(^|[\[{{.,])[ \t]*["']?{re.escape(name)}["']?[ \t]*[\].=]""", re.MULTILINE)
        if found := as_key.search(text, position):
            position = found.end() - 1
    return text.count("\n", 0, position) + 1
