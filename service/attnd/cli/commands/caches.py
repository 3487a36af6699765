"""`attnd caches`: lists the caches of every replica, largest first, and deletes those that it is told to."""

import asyncio
import json
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from attnd.cli.invocation import FAILED, OK, Failure
from attnd.client import AsyncClient, AsyncListedCache, AttndError
from attnd.errors import invalid

_FIELDS = "id", "replica", "tenant", "name", "bytes", "idle_seconds", "ttl_seconds", "lengths", "tier"


def main(
    url: str,
    admin_key: str | None = None,
    api_key: str | None = None,
    replica: str | None = None,
    tenant: str | None = None,
    name: str | None = None,
    id: str | None = None,
    min_idle_seconds: float = 0,
    top: int | None = None,
    timeout: float = 30,
    format: str = "text",
    delete: bool = False,
) -> int:
    if delete and not (tenant or name or id or min_idle_seconds):
        raise invalid("--delete came, but not which caches: add --tenant, --name, --id or --min-idle-seconds")

    replica = replica or (id.partition(".")[0] if id else None)

    def is_wanted(cache: AsyncListedCache) -> bool:
        is_idle = cache.idle_seconds >= min_idle_seconds
        return is_idle and tenant in (None, cache.tenant) and id in (None, cache.id)

    async def survey() -> dict[str, Any]:
        # With one retry only, a replica that is gone is soon reported.
        async with AsyncClient(url, api_key=admin_key or api_key, timeout=timeout, retries=1) as client:
            replicas = [replica] if replica else await client.replicas()
            found, unlisted = await _list(client, replicas, name, is_wanted)
            report = {
                "caches": [{field: getattr(cache, field) for field in _FIELDS} for cache in found[:top]],
                "tenants": _sums(found),
                "replicas": [each for each in replicas if each not in unlisted],
                "unlisted": unlisted,
            }
            return report | (await _delete(found[:top]) if delete else {})

    try:
        report = asyncio.run(survey())
    except AttndError as error:
        raise Failure(str(error)) from None
    if format == "json":
        print(json.dumps(report, indent=2))  # which escapes all but printable ASCII
    elif report["replicas"]:
        encoding = sys.stdout.encoding or "utf-8"
        print(_as_text(report).encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()
    if report["replicas"] and not admin_key:  # or a full pool could look empty
        print("attnd caches: only the admin key shows unnamed caches, and other tenants'", file=sys.stderr)
    problems = [f"{each} could not be listed: {cause}" for each, cause in report["unlisted"].items()]
    problems += [f"caches are left on {each}: {cause}" for each, cause in report.get("undeleted", {}).items()]
    for problem in problems:
        print(f"attnd caches: {problem}", file=sys.stderr)
    return FAILED if problems else OK


async def _list(
    client: AsyncClient, replicas: list[str], name: str | None, is_wanted: Callable[[AsyncListedCache], bool]
) -> tuple[list[AsyncListedCache], dict[str, str]]:
    """The caches, largest first; and why a replica's are missing. A silent replica holds up no other."""
    found: list[AsyncListedCache] = []
    failures: dict[str, str] = {}

    async def ask(replica: str) -> None:
        try:
            found.extend(filter(is_wanted, await client.list_caches(name=name, replica=replica)))
        except AttndError as error:
            failures[replica] = str(error)

    await asyncio.gather(*map(ask, replicas))
    return sorted(found, key=lambda cache: (-cache.bytes, cache.id)), dict(sorted(failures.items()))


async def _delete(caches: list[AsyncListedCache]) -> dict[str, Any]:
    """One at a time on each replica, which is left alone after its first failure."""
    deleted: list[str] = []
    failures: dict[str, str] = {}

    async def delete_on(replica: str) -> None:
        try:
            for cache in caches:
                if cache.replica == replica:
                    await cache.delete()
                    deleted.append(cache.id)
        except AttndError as error:
            failures[replica] = str(error)

    await asyncio.gather(*map(delete_on, {cache.replica for cache in caches}))
    return {"deleted": sorted(deleted), "undeleted": dict(sorted(failures.items()))}


def _sums(caches: list[AsyncListedCache]) -> list[dict[str, Any]]:
    counts, sizes = Counter(cache.tenant for cache in caches), Counter[str]()
    for cache in caches:
        sizes[cache.tenant] += cache.bytes
    return [{"tenant": name, "caches": counts[name], "bytes": size} for name, size in sizes.most_common()]


def _as_text(report: dict[str, Any]) -> str:
    caches, tenants, lines = report["caches"], report["tenants"], []
    if caches:
        sums = [(_size(each["bytes"]), f"{each['caches']:,}", each["tenant"]) for each in tenants]
        lines += _table(("SIZE", "TOKENS", "IDLE", "TTL", "TENANT", "ID", "NAME"), list(map(_row, caches)), 4)
        lines += ["", *_table(("SIZE", "CACHES", "TENANT"), sums, 2), ""]
    count, listed, unlisted = sum(each["caches"] for each in tenants), report["replicas"], report["unlisted"]
    summary = f"{_counted(count, 'cache')} on {_counted(len(listed), 'replica')}"
    summary += f", and {len(unlisted)} more could not be listed" if unlisted else ""
    summary += f"; deleted {len(report['deleted']):,}" if "deleted" in report else ""
    return "\n".join([*lines, summary])


def _row(cache: dict[str, Any]) -> tuple[str, ...]:
    # A name is a client's text. `repr` escapes all that is not printable, the controls of direction too.
    name = "" if cache["name"] is None else repr(cache["name"])
    times = _duration(cache["idle_seconds"]), _duration(cache["ttl_seconds"])
    return _size(cache["bytes"]), f"{max(cache['lengths']):,}", *times, cache["tenant"], cache["id"], name


def _table(heading: Sequence[str], rows: Sequence[Sequence[str]], numeric_columns: int) -> list[str]:
    """The numeric columns come first, and are aligned right."""
    widths = [max(map(len, column)) for column in zip(heading, *rows, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if column < numeric_columns else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in (heading, *rows)
    ]


def _size(count: int) -> str:
    for unit, length in ("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if count >= length:
            return f"{count / length:.1f} {unit}"
    return f"{count} B"


def _duration(seconds: float) -> str:
    for unit, length in ("d", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:.3g} {unit}"
    return f"{seconds:.0f} s"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
