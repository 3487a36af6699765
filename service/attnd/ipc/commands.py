"""What a worker can ask of the engine besides attention: about caches, resident tensors and regions.

Requests that name the same cache apply in the order in which they reach the engine. A command that fails has
changed nothing. To a command, another tenant's caches, tensors and regions do not exist.
"""

from typing import Literal, NamedTuple

from attnd.ipc.arena import TensorRef
from attnd_kernels.spec.cached import CacheShape
from attnd_kernels.spec.kv_layout import PartName

MAX_LAYERS = 1024
MAX_CACHES = MAX_TENSORS = 65536
MAX_REGIONS = 1024
CUDA_HANDLE_BYTES = 64

RegionKind = Literal["system", "cuda"]
Tier = Literal["device", "host", "disk"]


class Windows(NamedTuple):
    """What a cache's layers keep: their first `sink_tokens`, and a window of their last tokens."""

    window: int | list[int | None] | None = None  # for all layers, or for each; None keeps all
    sink_tokens: int = 0

    def of_layer(self, layer: int) -> int | None:
        return self.window[layer] if isinstance(self.window, list) else self.window


NO_WINDOWS = Windows()


class Description(NamedTuple):
    """The result of each command that creates, changes or describes a cache."""

    id: str
    shape: CacheShape
    ttl_seconds: float
    lengths: list[int]  # one for each layer
    name: str | None
    bytes: int  # of its pages and block tables, whether or not a fork shares them
    idle_seconds: float
    tenant: int
    windows: Windows
    starts: list[int]  # for each layer: where its window starts
    tier: Tier
    is_recovered: bool


class Listing(NamedTuple):
    caches: list[Description]  # in the order of their ids
    has_more: bool


class Create(NamedTuple):
    """An import reserves `lengths` tokens, and keeps the id secret until `FinishImport`."""

    new_id: str
    shape: CacheShape
    ttl_seconds: float
    lengths: list[int]
    name: str | None = None
    is_import: bool = False  # then the name must be free, but is not yet taken
    windows: Windows = NO_WINDOWS
    starts: list[int] | None = None  # of an import's windows


class ListCaches(NamedTuple):
    """The tenant's named caches, or for the admin all."""

    name: str | None
    after: str  # an id
    limit: int


class Describe(NamedTuple):
    id: str


class Delete(NamedTuple):
    id: str


class Fork(NamedTuple):
    """With `snapshot_seconds`, the fork is an export's: it always fits, and expires after that long unread.

    Its description has the `ttl_seconds` of its source even then.
    """

    id: str
    new_id: str
    snapshot_seconds: float | None = None
    name: str | None = None


class FinishImport(NamedTuple):
    id: str
    ttl_seconds: float
    name: str | None = None


class Truncate(NamedTuple):
    id: str
    length: int
    keep: list[int]  # strictly ascending, from `length` on
    takes_recovered: bool = False


class TokenSpan(NamedTuple):
    """One stored part of a layer's kept tokens, from the `start`-th on, and its place in the arena."""

    layer: int
    part: PartName
    start: int
    tokens: TensorRef  # [count, kv_heads, the part's width]


class ReadTokens(NamedTuple):
    """Copies from the cache to the arena."""

    id: str
    spans: list[TokenSpan]


class WriteTokens(NamedTuple):
    """The reverse of `ReadTokens`, for a cache that shares no page."""

    id: str
    spans: list[TokenSpan]


class UploadTensors(NamedTuple):
    """Makes all of the tensors resident, or none."""

    tensors: dict[str, TensorRef]  # by id


class FindTensors(NamedTuple):
    """Fails with `ref_not_found` unless all are resident."""

    ids: list[str]


class DropTensor(NamedTuple):
    tensor_id: str


class SystemRegion(NamedTuple):
    """Part of a POSIX shared-memory object."""

    name: str
    key: str
    offset: int
    byte_size: int


class CudaRegion(NamedTuple):
    """The start of another process's allocation on the GPU."""

    name: str
    handle: bytes
    device_id: int
    byte_size: int


Region = SystemRegion | CudaRegion


class Register(NamedTuple):
    region: Region


class Unregister(NamedTuple):
    """Ends once no request uses the region. With no name, it unregisters all regions of that kind."""

    kind: RegionKind
    name: str | None


class ListRegions(NamedTuple):
    kind: RegionKind
    name: str | None


RegionCommand = Register | Unregister | ListRegions
CacheCommand = Describe | Delete | Fork | FinishImport | Truncate | ReadTokens | WriteTokens
Command = Create | ListCaches | CacheCommand | UploadTensors | FindTensors | DropTensor | RegionCommand
Outcome = Description | Listing | list[Region] | None
