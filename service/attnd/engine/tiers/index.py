"""The state folder's index, a SQLite database with a header and block tables for each cache."""

import contextlib
import logging
import sqlite3
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from attnd.engine.kv_cache.columns import Ids, joined
from attnd.engine.task import TaskCoroutine, WaitUntil, sleep
from attnd.engine.tiers.health import RETRY_SECONDS, DiskHealth
from attnd.engine.tiers.records import Header, header_checksum
from attnd.errors import StartupError

log = logging.getLogger(__name__)

FILE_NAME = "index.sqlite"
STALL_SECONDS = 5.0  # a longer write counts as failing, so that no call goes on waiting for its mark

# These say nothing against the file's contents.
_DISK_ERRORS = (
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_READONLY,
)
# Headers lie apart from the tables, so that a mark rewrites one short row.
_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
CREATE TABLE IF NOT EXISTS headers (id TEXT PRIMARY KEY, header BLOB, checksum INTEGER);
CREATE TABLE IF NOT EXISTS tables (id TEXT PRIMARY KEY, content BLOB);
CREATE TABLE IF NOT EXISTS idle (id TEXT PRIMARY KEY, seconds REAL);
"""
_READ = """
SELECT header, checksum, content FROM headers JOIN tables USING (id) WHERE id = CAST(? AS TEXT)
"""


class Record(NamedTuple):
    id: str
    header: Header
    tables: bytes
    idle_seconds: float


@dataclass(slots=True)
class Changes:
    """One transaction."""

    headers: dict[str, Header | None] = field(default_factory=dict)  # None deletes the cache
    tables: dict[str, bytes] = field(default_factory=dict)
    idle: Mapping[str, float] | None = None  # replaces all idle times
    retired: list[Ids] = field(default_factory=list)  # blocks that the index lists until this is written

    def __bool__(self) -> bool:
        return bool(self.headers) or self.idle is not None

    def followed_by(self, later: "Changes") -> "Changes":
        idle = self.idle if later.idle is None else later.idle
        return Changes(
            self.headers | later.headers, self.tables | later.tables, idle, self.retired + later.retired
        )


class Index:
    """The engine's thread gathers changes, and another writes them, many in each transaction."""

    def __init__(self, folder: Path, health: DiskHealth, release: Callable[[Ids], None]) -> None:
        self._path, self._health, self._release = folder / FILE_NAME, health, release
        self._threads = ThreadPoolExecutor(2, "index")  # one writes, and the other times it
        self._pending = Changes(idle={})  # idle times hold only for the start that follows their shutdown
        self._next_write, self.written = 1, 0  # writes are numbered

    def open(self, has_pages: bool) -> list[Record]:
        """The sound records. A damaged index is replaced by what can still be read of it."""
        records: list[Record] = []
        faults: list[str] = []
        try:
            if has_pages and not (self._path.exists() and self._path.stat().st_size):
                faults.append("it is missing or empty, but there are page files")
            with _noting_damage(faults):
                self._connect()
                records = self._read(faults)
            if faults:
                self._replace(records, faults[0])
        except (OSError, sqlite3.Error) as error:
            raise StartupError(f"--state-dir: cannot open {self._path}: {error}") from None
        return records

    def put(self, cache_id: str, header: Header | None, tables: bytes | None = None) -> int:
        """Returns the number of the write that will have it."""
        self._pending.headers[cache_id] = header
        if tables is not None:
            self._pending.tables[cache_id] = tables
        return self._next_write

    def retire(self, blocks: Ids) -> None:
        """Releases the blocks of a record that has just been replaced, once that is on the disk."""
        self._pending.retired.append(blocks)

    def put_idle_times(self, seconds: Mapping[str, float]) -> int:
        self._pending.idle = seconds
        return self._next_write

    def wait_for_mark(self, write: int) -> TaskCoroutine[None]:
        """Returns once that write is on the disk, or the disk has failed."""
        if not (
            ended := WaitUntil(lambda: self.written >= write or "index" in self._health.failing)
        ).is_true():
            yield ended

    def run(self) -> TaskCoroutine[None]:
        while True:
            yield WaitUntil(lambda: bool(self._pending))
            changes, self._pending = self._pending, Changes()
            write, self._next_write = self._next_write, self._next_write + 1
            writing = self._threads.submit(self._write, changes)
            while (yield self._threads.submit(wait, [writing], STALL_SECONDS)).not_done:
                self._health.write_failed("index", f"a write has not ended in {STALL_SECONDS:g} s")
            try:
                writing.result()
            except sqlite3.Error as error:
                self._health.write_failed("index", error)
                self._pending = changes.followed_by(self._pending)
                yield sleep(RETRY_SECONDS)
            else:
                self.written = write
                self._health.wrote("index")
                self._release(joined(changes.retired))

    def checkpoint(self) -> TaskCoroutine[None]:
        """Moves the write-ahead log into the database, so that a stopped server's index is one file."""
        try:
            yield self._threads.submit(self._database.execute, "PRAGMA wal_checkpoint(TRUNCATE)")
        except sqlite3.Error as error:
            log.warning("the index of --state-dir keeps its write-ahead log: %s", error)

    def _connect(self) -> None:
        self._path.touch(0o600)  # SQLite gives its other files the same mode
        self._database = sqlite3.connect(self._path, check_same_thread=False)
        self._database.executescript(_SCHEMA)

    def _read(self, faults: list[str]) -> list[Record]:
        """A scan ends at the first damaged page. So both tables give ids, and each record is read alone."""
        database, records = self._database, []
        ids: dict[bytes, None] = {}
        idle: dict[bytes, object] = {}
        for table in "headers", "tables":
            with _noting_damage(faults):
                ids.update(database.execute(f"SELECT CAST(id AS BLOB), NULL FROM {table}"))
        with _noting_damage(faults):
            idle.update(database.execute("SELECT CAST(id AS BLOB), seconds FROM idle"))
        for cache_id in ids:
            with _noting_damage(faults):
                text, checksum, tables = database.execute(_READ, [cache_id]).fetchone() or [None] * 3
                records.append(_checked_record(cache_id, text, checksum, tables, idle.get(cache_id)))
        with _noting_damage(faults):
            if (verdict := database.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
                faults.append(verdict)
        return records

    def _replace(self, records: list[Record], fault: str) -> None:
        """The old file is kept as evidence, until the next damage."""
        self._database.close()
        self._path.replace(aside := self._path.with_suffix(".damaged"))
        self._path.with_name(f"{FILE_NAME}-wal").unlink(missing_ok=True)
        self._connect()
        self._write(Changes({r.id: r.header for r in records}, {r.id: r.tables for r in records}))
        self._health.found_damage(
            f"{FILE_NAME}: {fault}. {len(records)} caches could be read, and any others are lost. "
            f"The file is kept as {aside.name}"
        )

    def _write(self, changes: Changes) -> None:
        with self._database as database:
            database.executemany("REPLACE INTO tables VALUES (?, ?)", changes.tables.items())
            for cache_id, header in changes.headers.items():
                if header:
                    text = header.encode()
                    row = cache_id, text, header_checksum(cache_id.encode(), text)
                    database.execute("REPLACE INTO headers VALUES (?, ?, ?)", row)
                else:
                    database.execute("DELETE FROM headers WHERE id = ?", [cache_id])
                    database.execute("DELETE FROM tables WHERE id = ?", [cache_id])
            if changes.idle is not None:
                database.execute("DELETE FROM idle")
                database.executemany("INSERT INTO idle VALUES (?, ?)", changes.idle.items())


def _checked_record(cache_id: object, text: object, checksum: object, tables: object, idle: object) -> Record:
    """A damaged database may give a value of any type."""
    if not (isinstance(cache_id, bytes) and isinstance(text, bytes) and isinstance(tables, bytes)):
        raise sqlite3.DatabaseError("a record lacks a part")
    if header_checksum(cache_id, text) != checksum:
        raise sqlite3.DatabaseError("a header fails its checksum")
    if zlib.crc32(tables) != (header := Header.decode(text)).tables_checksum:
        raise sqlite3.DatabaseError("a block table fails its checksum")
    return Record(cache_id.decode(), header, tables, idle if isinstance(idle, float) else 0)


@contextlib.contextmanager
def _noting_damage(faults: list[str]) -> Iterator[None]:
    try:
        yield
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in _DISK_ERRORS:
            raise
        faults.append(str(error))
