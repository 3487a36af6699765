"""The methods of a client, each written once as an `IoCall` for `Client` and `AsyncClient`."""

import contextlib
import io
import math
import os
import ssl
from collections.abc import Mapping, Sequence
from functools import partial
from typing import IO, Any, Generic, NotRequired, TypedDict, TypeVar, Unpack
from urllib.parse import quote, urlencode

from attnd.client import caches, computing, listing, sdpa
from attnd.client.caches import JSON, C
from attnd.client.errors import AttndError, InvalidRequest, RefNotFound, Unavailable
from attnd.client.io_drivers import CANCELLATIONS, IoCall, clean_up, undone_if_cancelled
from attnd.client.listing import L
from attnd.client.options import Spec, as_text, dtype_name
from attnd.client.streams import Path, Source
from attnd.client.tensors import Resident, Tensor, deliver, device_of
from attnd.client.transport import HttpRequest, Transport

T = TypeVar("T")

MAX_LENGTH = 2**30  # which no layer reaches
MAX_TIMEOUT_SECONDS = 2e6  # `poll` takes 31 bits of milliseconds


class NewCache(TypedDict):
    """The fields of `POST /v1/caches`."""

    kv_heads: int
    head_dim: int
    dtype: Any  # a name, or a NumPy or torch dtype
    layers: NotRequired[int | None]
    v_head_dim: NotRequired[int | None]
    ttl_seconds: NotRequired[float | None]
    v_from_k: NotRequired[int | None]
    storage_dtype: NotRequired[Any]
    window: NotRequired[int | Sequence[int | None] | None]
    sink_tokens: NotRequired[int | None]


class BaseClient(Generic[C]):
    _cache_type: type[C]

    def __init__(
        self,
        url: str = "http://localhost:8000",
        *,
        api_key: str | None = None,
        timeout: float | None = 300.0,
        retries: int = 4,
        headers: Mapping[str, str] | None = None,
        ssl_context: ssl.SSLContext | None = None,
        restart_seconds: float = 180.0,
    ) -> None:
        """`timeout` is the seconds that the server may be silent. Nothing is sent until the first call.

        A call on a cache waits up to `restart_seconds` for its server, if that has a state folder.
        """
        if not isinstance(url, str):
            raise InvalidRequest(f"url is a {type(url).__name__}, but must be text")
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise InvalidRequest(f"timeout is {timeout!r}, but must be seconds above 0, or None")
        if type(retries) is not int or retries < 0:
            raise InvalidRequest(f"retries is {retries!r}, but must be an integer from 0 up")
        if not (isinstance(restart_seconds, int | float) and restart_seconds >= 0):
            raise InvalidRequest(f"restart_seconds is {restart_seconds!r}, but must be seconds from 0 up")
        for name, value, kind in (
            ("api_key", api_key, str),
            ("headers", headers, Mapping),
            ("ssl_context", ssl_context, ssl.SSLContext),
        ):
            if not (value is None or isinstance(value, kind)):
                raise InvalidRequest(f"{name} is a {type(value).__name__}, but must be a {kind.__name__}")
        self.url, headers = url.strip(), dict(headers or {})
        if api_key is not None:
            headers["authorization"] = f"Bearer {api_key.strip()}"
        if (timeout or math.inf) > MAX_TIMEOUT_SECONDS:
            timeout = None
        self._settings = dict[str, Any](
            timeout=timeout,
            retries=retries,
            headers=headers,
            ssl_context=ssl_context,
            restart_seconds=restart_seconds,
        )
        self._transport = Transport(self.url, headers, timeout, retries, ssl_context, restart_seconds)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.url!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the settings alone: the receiving process opens its own connections."""
        return partial(type(self), self.url, **self._settings), ()


def attention(
    self: BaseClient[Any], q: Tensor, k: Tensor = None, v: Tensor = None, **options: Any
) -> IoCall[Any]:
    """`POST /v1/attention`, whose tensors and options it takes by name.

    Returns `out`; or a tuple of `out`, then `lse` and `probs` as asked for. They are torch tensors on `q`'s
    device if `q` is one, and else NumPy arrays. `caches` lists caches, whose `positions` are filled in.
    """
    return computing.attention(self._transport, q, k, v, options)


def scaled_dot_product_attention(
    self: BaseClient[Any],
    query: T,
    key: T,
    value: T,
    attn_mask: Tensor = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> IoCall[T]:
    """As `torch.nn.functional.scaled_dot_product_attention`, so `is_causal` is aligned top-left."""
    if dropout_p:
        raise InvalidRequest(f"dropout_p is {dropout_p}, but must be 0: attnd computes inference only")
    q, k, v, options, shape = sdpa.translate(query, key, value, attn_mask, is_causal, enable_gqa)
    out = yield from computing.attention(self._transport, q, k, v, options | {"scale": scale})
    return deliver(out.reshape(shape), device_of(query))  # type: ignore[no-any-return]


def merge(
    self: BaseClient[Any], out: Tensor, lse: Tensor, *, timeout_ms: float | None = None
) -> IoCall[tuple[Any, Any]]:
    """Joins attention over disjoint sets of keys. `out` and `lse` each list the parts, or stack them."""
    return computing.merge(self._transport, out, lse, timeout_ms)


def explain(
    self: BaseClient[Any], mask: Spec | None = None, bias: Spec | None = None, *, sq: int, sk: int
) -> IoCall[dict[str, Any]]:
    """What a mask and a bias mean: their canonical forms, and the visible `area` with its `picture`."""
    return (yield from self._transport.call(HttpRequest("GET", _explain_path(mask, bias, sq, sk)))).json()


def draw(self: BaseClient[Any], mask: Spec | None = None, *, sq: int, sk: int) -> IoCall[str]:
    """A mask as SVG."""
    request = HttpRequest("GET", _explain_path(mask, None, sq, sk), headers="accept: image/svg+xml\r\n")
    return str((yield from self._transport.call(request)).body, "utf-8")


def info(self: BaseClient[Any], *, replica: str | None = None) -> IoCall[dict[str, Any]]:
    """The server's version, device, back end and limits; and the name of the `replica` that responded."""
    response = yield from self._transport.call(HttpRequest("GET", "/v1/info", replica=replica))
    return response.json() | {"replica": response.header(b"x-attnd-replica")}


def is_ready(self: BaseClient[Any]) -> IoCall[bool]:
    """Probes readiness once, with no retry. A server that cannot be reached is not ready."""
    try:
        yield from self._transport.call(HttpRequest("GET", "/health/ready"), retries=0)
    except (Unavailable, ConnectionError, TimeoutError):
        return False
    return True


def upload(self: BaseClient[Any], tensor: Tensor, *, replica: str | None = None) -> IoCall[Resident]:
    """Leaves a tensor on the server. The result stands in for it in `attention` and `merge`."""
    return computing.upload(self._transport, tensor, replica)


def drop(self: BaseClient[Any], resident: Resident | str, *, replica: str | None = None) -> IoCall[None]:
    """Frees a resident tensor on one replica. It is no error if the tensor is already gone."""
    name = resident.id if isinstance(resident, Resident) else resident
    if not (isinstance(name, str) and name and name.isascii()):
        raise InvalidRequest(f"resident is a {type(name).__name__}, but must be what upload gave, or its id")
    request = HttpRequest("DELETE", f"/v1/tensors/{quote(name, '')}", replica=replica)
    with contextlib.suppress(RefNotFound):
        yield from self._transport.call(request)


def replicas(self: BaseClient[Any]) -> IoCall[list[str]]:
    """The names of the replicas behind the proxy, ready or not. A server gives its own alone."""
    return listing.replicas(self._transport)


def create_cache(
    self: BaseClient[C], *, replica: str | None = None, name: str | None = None, **fields: Unpack[NewCache]
) -> IoCall[C]:
    """An empty cache of `layers` (default 1), `kv_heads`, `head_dim` and `dtype`.

    `list_caches` finds it by its `name`. One that is in use on that replica raises `NameTaken`.
    """
    named: dict[str, Any] = {"dtype": None, **fields}
    named |= {
        each: dtype_name(named[each]) for each in ("dtype", "storage_dtype") if named.get(each) is not None
    }
    body = as_text("a cache", named | caches.name_field(name)).encode()
    request = HttpRequest("POST", "/v1/caches", [body], replica, JSON)
    return undone_if_cancelled(_cache(self, request), caches.delete)


def create_caches(self: BaseClient[C], count: int, replica: str | None, fields: NewCache) -> IoCall[list[C]]:
    if type(count) is not int or count < 0:
        raise InvalidRequest(f"count is {count!r}, but must be an integer from 0 up")
    if fields.get("name") is not None:
        raise InvalidRequest("name came, but no two caches may share one: use create_cache for each")
    made: list[C] = []
    try:
        for _ in range(count):
            made.append((yield from create_cache(self, replica=replica, **fields)))
            replica = made[0].replica
    except AttndError as error:
        yield from caches.delete_all(made, error)
        raise
    except CANCELLATIONS as cancellation:
        yield from clean_up(caches.delete_all(made), cancellation)
        raise
    return made


def cache(self: BaseClient[C], cache_id: str, *, recovered: bool = False) -> IoCall[C]:
    """The cache with this id, which another client may have made.

    With `recovered`, one that a crash has cut short is taken up as it is, and raises no `CacheRecovered`.
    """
    if not (isinstance(cache_id, str) and "." in cache_id and cache_id.isascii()):
        raise InvalidRequest(f"cache_id is {cache_id!r}, but must be a replica's name, a dot and a secret")
    path, replica = caches.path_of(cache_id), cache_id.partition(".")[0]
    if recovered:
        body = as_text("a truncate", {"length": MAX_LENGTH, "recovered": True}).encode()
        return _cache(self, HttpRequest("POST", f"{path}/truncate", [body], replica, JSON))
    return _cache(self, HttpRequest("GET", path, replica=replica))


def list_caches(
    self: BaseClient[Any], kind: type[L], name: str | None, replica: str | None
) -> IoCall[list[L]]:
    return listing.list_caches(self._transport, partial(kind, self), name, replica)


def import_cache(
    self: BaseClient[C],
    source: Path | IO[bytes] | bytes,
    *,
    replica: str | None = None,
    name: str | None = None,
) -> IoCall[C]:
    """A new cache from an export, which is streamed from a path, a binary file or bytes."""
    path = caches.with_query("/v1/caches/import", caches.name_field(name))
    with contextlib.ExitStack() as stack:
        if isinstance(source, str | os.PathLike):
            source = stack.enter_context(open(source, "rb"))
        elif isinstance(source, bytes | bytearray | memoryview):
            source = io.BytesIO(source)
        request = HttpRequest("POST", path, Source(source), replica, computing.BINARY)
        return (yield from undone_if_cancelled(_cache(self, request), caches.delete))


def _cache(client: BaseClient[C], request: HttpRequest) -> IoCall[C]:
    return client._cache_type(client, (yield from client._transport.call(request)).json())


def _explain_path(mask: Spec | None, bias: Spec | None, sq: int, sk: int) -> str:
    given = {"mask": mask, "bias": bias, "sq": sq, "sk": sk}
    texts = {name: as_text(name, value) for name, value in given.items()}
    return "/v1/explain?" + urlencode(texts, errors="replace")
