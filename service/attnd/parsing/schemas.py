"""The pydantic models of requests and responses.

`Options` checks every request. The models with tensors only describe them for /openapi.json: `attnd.wire`
reads tensor data straight into arrays.
"""

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    NonNegativeInt,
    PositiveInt,
    RootModel,
    field_serializer,
)

from attnd.errors import Code

MAX_ID_LENGTH = 1024  # no id is longer. A 404 lists the missing ones, so it must not take any text for one.

FloatDtype = Literal["float32", "float16", "bfloat16", "float64"]
IntegerDtype = Literal["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
Align = Annotated[
    Literal["top_left", "bottom_right"] | None,
    Field(description="Row i stands at key i, or at i + sk - sq. Optional only where sq equals sk."),
]


class Model(BaseModel):
    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        """Leaves out `"default": null`, since openapi-typescript makes a field with a default required."""
        schema = handler(core_schema)
        for field in handler.resolve_ref_schema(schema).get("properties", {}).values():
            if "default" in field and field["default"] is None:
                del field["default"]
        return schema


class Strict(Model):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class CausalMask(Strict):
    """A row sees the keys up to its own position."""

    type: Literal["causal"]
    align: Align = None


class WindowMask(Strict):
    """A row sees `left` keys before its position and `right` after. A negative or null side is unbounded."""

    type: Literal["window"]
    left: int | None
    right: int | None
    sink_tokens: NonNegativeInt | None = Field(
        None, description="Leading keys that the left side never hides."
    )
    align: Align = None


class GenericMask(Strict):
    """Row i sees key j when i - y + 1 <= j < i + x."""

    type: Literal["generic"]
    y: int
    x: int


class PrefixMask(Strict):
    """Causal, and every row sees the first `length` keys. A list gives one length a sequence."""

    type: Literal["prefix"]
    length: NonNegativeInt | list[NonNegativeInt]
    align: Align = None


class ChunkedMask(Strict):
    """Causal within each run of `size` positions."""

    type: Literal["chunked"]
    size: PositiveInt
    align: Align = None


class ElementwiseBias(Strict):
    """Adds `bias_values` to the scores."""

    type: Literal["elementwise"]


class AlibiBias(Strict):
    """Subtracts a slope times the distance. Without `alibi_slopes`, the slopes are the ALiBi paper's."""

    type: Literal["alibi"]


class RelativeBias(Strict):
    """Adds the row of `bias_values` that T5's bucket for the key's distance picks."""

    type: Literal["relative"]
    max_distance: int | None = Field(
        None, ge=2, lt=2**63, description="Keys from this distance on share a bucket. Default 128."
    )
    bidirectional: bool | None = Field(
        None, description="True, the default, for an encoder; false for a decoder."
    )


MaskObject = CausalMask | WindowMask | GenericMask | PrefixMask | ChunkedMask
Mask = str | Literal[0, 1, 2] | Annotated[MaskObject, Field(discriminator="type")]
BiasObject = ElementwiseBias | AlibiBias | RelativeBias
Bias = str | Literal[0, 1, 2] | Annotated[BiasObject, Field(discriminator="type")]
Lengths = Annotated[list[NonNegativeInt], Field(fail_fast=True)]
BlockSize = PositiveInt | Annotated[list[PositiveInt], Field(min_length=2, max_length=2, fail_fast=True)]


Timeout = Annotated[float | None, Field(gt=0, description="a finite number of milliseconds above 0")]
Refs = Annotated[
    dict[str, str | None] | None,
    Field(
        description="an object of ids from POST /v1/tensors, by the name of the tensor that each stands for"
    ),
]


# In the models that check requests, each description completes "it must be", for error messages.
class Options(Strict):
    layout: str | None = Field(None, description="the axis order: an order of sd, hsd, bsd or bhsd, or thd")
    v_layout: str | None = Field(None, description="another order of the layout's letters, for v alone")
    q_lens: Lengths | None = Field(None, description="a list of integers from 0 up: each sequence's rows")
    kv_lens: Lengths | None = Field(None, description="a list of integers from 0 up: each sequence's keys")
    mask: Mask | None = Field(None, description="a mask string such as causal or b:127,0, or a mask object")
    bias: Bias | None = Field(None, description="a bias string such as alibi or e:1, or a bias object")
    scale: float | None = Field(None, description="a finite number; the default is 1/sqrt(head size)")
    softcap: float | None = Field(None, ge=0, description="a finite number that is not negative; 0 is off")
    block_size: BlockSize | None = Field(
        None, description="a positive integer, or a list of two: the rows and keys in a block of block_mask"
    )
    v_from_k: int | None = Field(
        None, ge=1, le=512, description="an integer from 1 to 512: v is that many first values of each key"
    )
    dtype: FloatDtype | None = Field(
        None,
        description="float32 (the default), float16, bfloat16 or float64: the dtype of nested q, k and v",
    )
    return_lse: bool | None = Field(None, description="true or false")
    return_probs: bool | None = Field(None, description="true or false")
    timeout_ms: Timeout = None
    refs: Refs = None
    caches: Annotated[list[str], Field(fail_fast=True)] | None = Field(
        None, description="a list of cache ids, one for each sequence"
    )
    layer: NonNegativeInt | None = Field(
        None, description="an integer from 0 (the default) up: the caches' layer"
    )
    positions: Lengths | None = Field(
        None, description="a list of integers from 0 up: the length of each cache before this request"
    )
    mask_span: Literal["new"] | None = Field(
        None, description='"new", to say that mask_values covers only the appended keys'
    )


class MergeOptions(Strict):
    dtype: FloatDtype | None = Field(
        None, description="float32 (the default), float16, bfloat16 or float64: the dtype of a nested out"
    )
    timeout_ms: Timeout = None
    refs: Refs = None


class UploadOptions(Strict):
    dtype: FloatDtype | None = Field(
        None, description="float32 (the default), float16, bfloat16 or float64: the dtype of nested lists"
    )


class NoOptions(Strict):
    pass


Name = Annotated[
    str | None,
    Field(min_length=1, max_length=256, description="a string of 1 to 256 characters: a cache's name"),
]


class NameOptions(Strict):
    name: Name = None


class ListOptions(NameOptions):
    limit: int | None = Field(None, ge=1, le=1000, description="an integer from 1 to 1000, by default 100")
    after: str | None = Field(None, max_length=MAX_ID_LENGTH, description="the next of an earlier page")


Tokens = Annotated[int, Field(ge=0, le=2**30)]
StorageDtype = FloatDtype | Literal["float8_e4m3fn"]


class CacheRequest(Strict):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"layers": 1, "kv_heads": 8, "head_dim": 128, "dtype": "bfloat16"}]}
    )

    layers: PositiveInt | None = Field(None, description="an integer from 1 (the default) to 1024")
    kv_heads: int = Field(ge=1, le=2**22, description="an integer from 1 to 4194304: the heads of k and v")
    head_dim: int = Field(
        ge=1,
        le=576,
        description="an integer from 1 to 512, or to 576 with v_from_k: the head size of q and k",
    )
    v_head_dim: int | None = Field(
        None, ge=1, le=512, description="an integer from 1 to 512; the default is head_dim"
    )
    dtype: FloatDtype = Field(description="float32, float16, bfloat16 or float64")
    ttl_seconds: float | None = Field(
        None, gt=0, description="a finite number above 0: how long the cache may stand idle, by default 600"
    )
    name: Name = None
    v_from_k: int | None = Field(
        None,
        ge=1,
        le=512,
        description="an integer from 1 to 512: v is not stored, but is k's first values",
    )
    storage_dtype: StorageDtype | None = Field(None, description="float8_e4m3fn, or by default the dtype")
    window: Tokens | Annotated[list[Tokens | None], Field(max_length=1024, fail_fast=True)] | None = Field(
        None,
        description="an integer from 0 to 2^30: the tokens kept before an append; or a list with one, "
        "or null to keep all, for each layer",
    )
    sink_tokens: Tokens | None = Field(
        None, description="an integer from 0 (the default) to 2^30: the first tokens, which no window drops"
    )


class TruncateRequest(Strict):
    length: NonNegativeInt = Field(description="an integer from 0 up: the most tokens that a layer keeps")
    keep: Lengths | None = Field(
        None, description="an ascending list of integers from length on: the tokens that then follow"
    )
    recovered: bool | None = Field(None, description="true or false: whether to take up a recovered cache")


NonFinite = Annotated[str, Field(pattern=r"^([+-]?[Ii][Nn][Ff]([Ii][Nn][Ii][Tt][Yy])?|[Nn][Aa][Nn])$")]
Base64 = Annotated[
    str, Field(description="Little-endian, row-major bytes.", json_schema_extra={"contentEncoding": "base64"})
]


_TYPED_RANKS = 5  # of /v1/merge's out, the most that any operation takes


def _unroll(schema: dict[str, Any]) -> None:
    """Spells out a nested list's first ranks, since TypeScript refuses a generated type that holds itself.

    Deeper lists recurse through `unevaluatedItems`. That validates as `items` does, but code generators
    ignore it, and type those lists' members as unknown.
    """
    *scalars, recursive = schema["anyOf"]
    nested = {"type": "array", "unevaluatedItems": recursive["items"]}
    for _ in range(_TYPED_RANKS):
        nested = {"type": "array", "items": {"anyOf": [*scalars, nested]}}
    schema["anyOf"] = [*scalars, nested]


class Numbers(RootModel["float | NonFinite | list[Numbers]"]):
    """A rectangular nested list. Non-finite numbers are the strings "-Infinity", "Infinity" and "NaN"."""

    model_config = ConfigDict(json_schema_extra=_unroll)


class Flags(RootModel["bool | Literal[0, 1] | list[Flags]"]):
    """A rectangular nested list; true or 1 is visible."""

    model_config = ConfigDict(json_schema_extra=_unroll)


class Integers(RootModel["int | list[Integers]"]):
    """A rectangular nested list."""

    model_config = ConfigDict(json_schema_extra=_unroll)


class FloatTensor(Strict):
    dtype: FloatDtype
    shape: list[NonNegativeInt]
    data: list[float | NonFinite] | Base64


class MaskTensor(Strict):
    dtype: Literal["bool"] | IntegerDtype
    shape: list[NonNegativeInt]
    data: list[bool | Literal[0, 1]] | Base64


class IntegerTensor(Strict):
    dtype: IntegerDtype
    shape: list[NonNegativeInt]
    data: list[int] | Base64


Tensor = Numbers | FloatTensor


def _requires_any(*choices: list[str]) -> dict[str, Any]:
    """Inside `allOf`, since openapi-typescript would make a bare `anyOf` a union that takes any value."""
    return {"allOf": [{"anyOf": [{"required": fields} for fields in choices]}]}


class AttentionRequest(Options):
    """Tensors and options. Null means absent."""

    model_config = ConfigDict(
        json_schema_extra={
            **_requires_any(["q", "k", "v"], ["q", "k", "v_from_k"], ["q", "caches"], ["refs"]),
            "examples": [
                {"q": [[1, 0], [0, 1]], "k": [[1, 0], [0, 1]], "v": [[1, 2], [3, 4]], "mask": "causal"}
            ],
        }
    )

    q: Tensor | None = Field(None, description="Required, unless refs names it.")
    k: Tensor | None = Field(None, description="Required, unless refs names it or there are caches.")
    v: Tensor | None = Field(None, description="As k; but absent with v_from_k, the option or the caches'.")
    bias_values: Tensor | None = Field(
        None, description="Added to the scores; broadcasts to probs. For a relative bias: [buckets,h]."
    )
    alibi_slopes: Tensor | None = Field(None, description="[h], [1,h] or [b,h].")
    mask_values: Flags | MaskTensor | None = Field(None, description="ANDed with mask; broadcasts to probs.")
    sink_logits: Tensor | None = Field(None, description="[h]; joins the softmax's denominator.")
    key_ranges: Integers | IntegerTensor | None = Field(
        None, description="[...,sq or 1,n,2]: a row sees only the keys in its 1 to 4 ranges [start, stop)."
    )
    block_mask: Flags | MaskTensor | None = Field(
        None, description="[...,ceil(sq/rows),ceil(sk/keys)]: a row sees only the keys in true blocks."
    )
    key_indices: Integers | IntegerTensor | None = Field(
        None, description="[...,sq,n]: a row sees only the keys listed. Numbers that name no key are padding."
    )
    token_positions: Integers | IntegerTensor | None = Field(
        None, description="[b,n] or [n]: the last n keys' positions, which mask and bias then compare."
    )


class AttentionAnswer(Model):
    """Tensors take the form that q had."""

    out: Tensor = Field(description="In q's layout and dtype, with v's head size.")
    lse: Tensor | None = Field(None, description="With return_lse: q's layout without d; a natural log.")
    probs: Tensor | None = Field(
        None, description="With return_probs: [b,h,sq,sk], less the layout's absent axes."
    )


class MergeRequest(MergeOptions):
    """Attention over disjoint sets of keys, with the parts stacked on a new first axis."""

    model_config = ConfigDict(
        json_schema_extra={
            **_requires_any(["out", "lse"], ["refs"]),
            "examples": [{"out": [[[1, 2]], [[3, 4]]], "lse": [[0], [0]]}],
        }
    )

    out: Tensor | None = Field(None, description="The parts first and d last.")
    lse: Tensor | None = Field(None, description="out's shape without d. A part at -inf counts for nothing.")


class MergeAnswer(BaseModel):
    """Without the axis of parts. Tensors take the form that out had."""

    out: Tensor
    lse: Tensor


class UploadRequest(UploadOptions):
    """One or more tensors, under any names but dtype."""

    model_config = ConfigDict(extra="allow", json_schema_extra={"examples": [{"bias_values": [[0, -1]]}]})

    __pydantic_extra__: dict[str, Tensor | Flags | MaskTensor | IntegerTensor | None]


class UploadAnswer(BaseModel):
    refs: dict[str, str] = Field(description="Each tensor's id: the same on every replica.")


class CacheAnswer(BaseModel):
    id: str = Field(description="The replica's name, a dot and a secret.")
    layers: int
    kv_heads: int
    head_dim: int
    v_head_dim: int
    dtype: FloatDtype
    ttl_seconds: float
    lengths: list[int] = Field(description="The tokens in each layer.")
    name: str | None
    bytes: int = Field(description="Its pages and block tables, whether or not a fork shares them.")
    idle_seconds: float = Field(description="Since its last use. Every call but a listing is a use.")
    v_from_k: int | None
    storage_dtype: StorageDtype
    window: int | list[int | None] | None
    sink_tokens: int
    starts: list[int] = Field(description="Each layer keeps its sink tokens, and every token from here on.")
    tier: Literal["device", "host", "disk"] = Field(description="The lowest that holds a part of it.")
    durable: bool = Field(
        description="Whether the server has a state folder, and so keeps it across restarts."
    )

    @field_serializer("ttl_seconds")
    def _as_integer_if_whole(self, seconds: float) -> Any:
        return int(seconds) if seconds.is_integer() and seconds < 2**53 else seconds


class ListedCache(CacheAnswer):
    tenant: str
    recovered: bool = Field(description="A crash cut it short, and no truncate has taken it up since.")


class CacheList(BaseModel):
    caches: list[ListedCache] = Field(description="In the order of their ids. A page may end before limit.")
    next: str | None = Field(description="Send it as after for the next page. Null on the last.")


class ExplainAnswer(BaseModel):
    mask: str = Field(description="The canonical form.")
    bias: str = Field(description="The canonical form.")
    y: int | None = Field(description="The mask as g:y,x would state it; null unless it is one band.")
    x: int | None
    area: int = Field(description="Visible pairs.")
    picture: list[str] = Field(description="# is visible. Scaled down past 64 rows or columns.")


class Limits(BaseModel):
    max_body_bytes: int
    max_json_bytes: int
    max_flops: int
    max_queue_bytes: int
    max_queue_requests: int
    cache_bytes: int = Field(description="What caches and resident tensors may hold together.")


class Info(BaseModel):
    version: str
    device: str = Field(description="cpu or cuda:N.")
    backend: str = Field(description="The fastest back end in use: hopper, portable or cpu.")
    fallback: str | None = Field(description="Why a faster back end that suits the device is off.")
    workers: int = Field(description="HTTP processes.")
    limits: Limits


class ReplicaList(BaseModel):
    replicas: list[str] = Field(description="Each one's name, for X-Attnd-Replica.")


class Health(Model):
    status: Literal["ok"] = "ok"
    live: bool | None = Field(default=None, description="From /v2/health/live.")
    ready: bool | None = Field(default=None, description="From the readiness routes under /v2.")
    name: str | None = Field(default=None, description="From a model's readiness route.")


class ErrorAnswer(Model):
    error: str = Field(description="One sentence for people.")
    code: Code
    ids: list[str] | None = Field(None, description="With cache_not_found and ref_not_found: the missing.")
    lengths: list[int] | None = Field(None, description="With position_mismatch: each cache's true length.")
    id: str | None = Field(None, description="With name_taken: the cache that has the name.")
    recovered: dict[str, list[int]] | None = Field(
        None,
        description="With cache_not_found: by id, each layer's length in the caches that a crash cut short.",
    )
