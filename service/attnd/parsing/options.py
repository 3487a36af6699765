"""Checks options by name, and reads them from the text of a query string or of safetensors metadata."""

import difflib
import json
from collections.abc import Collection, Iterable
from typing import Any, Generic, TypeVar
from urllib.parse import parse_qsl

from pydantic import ValidationError

from attnd.errors import ServiceError, invalid, shown
from attnd.parsing.schemas import (
    CacheRequest,
    ListOptions,
    MergeOptions,
    NameOptions,
    NoOptions,
    Options,
    Strict,
    TruncateRequest,
    UploadOptions,
)
from attnd.wire.json_text import without_repeats
from attnd_kernels.spec.biases import parse_bias
from attnd_kernels.spec.check import TENSOR_NAMES
from attnd_kernels.spec.mask_syntax import parse_mask
from attnd_kernels.spec.parsing import parse_number

M = TypeVar("M", bound=Strict)


class RouteSchema(Generic[M]):
    """The tensors and options that a route takes. With `tensors` None, a tensor may have any name."""

    def __init__(self, tensors: tuple[str, ...] | None, model: type[M], example: str) -> None:
        self.tensors, self.model, self.example = tensors, model, example
        self.option_names = frozenset(model.model_fields)

    def is_tensor(self, name: str) -> bool:
        return name not in self.option_names if self.tensors is None else name in self.tensors


ATTENTION = RouteSchema(TENSOR_NAMES, Options, '{"q": ..., "k": ..., "v": ...}')
MERGE = RouteSchema(("out", "lse"), MergeOptions, '{"out": ..., "lse": ...}')
UPLOAD = RouteSchema(None, UploadOptions, '{"bias_values": ...}')
CREATE = RouteSchema((), CacheRequest, '{"layers": 1, "kv_heads": 8, "head_dim": 128, "dtype": "bfloat16"}')
TRUNCATE = RouteSchema((), TruncateRequest, '{"length": 0}')
NAME = RouteSchema((), NameOptions, '{"name": "system-prompt"}, or no body')
LIST = RouteSchema((), ListOptions, "no body")
NOTHING = RouteSchema((), NoOptions, "{} or no body")

OPTION_NAMES = ATTENTION.option_names

# The spec reads a mask object's JSON text itself.
_STRINGS = ("layout", "v_layout", "dtype", "storage_dtype", "mask", "bias", "mask_span")
_VERBATIM = ("name", "after")  # with their spaces and quotes, and even "null"
_FRACTIONS = ("scale", "softcap", "timeout_ms", "ttl_seconds")
_FLAGS = {"true": True, "1": True, "false": False, "0": False}

# What other attention libraries call things.
_ADVICE = {
    name: advice
    for names, advice in {
        "query queries": "use q",
        "key keys": "use k",
        "value values": "use v",
        "is_causal causal": 'use mask, such as "causal", "t" (top-left) or "b" (bottom-right)',
        "attn_mask attention_mask": "use mask_values for a bool mask, or bias_values for one that is added",
        "key_padding_mask": "use kv_lens, or mask_values with true for visible keys",
        "segment_ids document_ids": "use key_ranges, with the start and the stop of each row's segment",
        "indices topk_indices": "use key_indices, with four axes such as [b, 1, sq, n]",
        "position_ids": "use token_positions for a draft tree, and apply rotary embeddings before the call",
        "head_dim_v kv_lora_rank": "use v_from_k",
        "attn_bias": "use bias_values",
        "window_size sliding_window window": 'use mask, such as "b:127,0" for a window of 128 keys',
        "softmax_scale sm_scale scaling": "use scale",
        "logits_soft_cap attn_logit_softcapping": "use softcap",
        "cu_seqlens cu_seqlens_q": 'use q_lens with layout "thd": lengths, not their running sum',
        "cu_seqlens_k cu_seqlens_kv": 'use kv_lens with layout "thd": lengths, not their running sum',
        "sinks s_aux": "use sink_logits",
        "return_attn_probs need_weights output_attentions": "use return_probs",
        "return_softmax_lse": "use return_lse",
        "past_key_values kv_cache k_cache v_cache cache cache_id": "use caches, a list of ids",
        "cache_seqlens cache_position": "use positions",
        "layer_idx": "use layer",
        "enable_gqa": "drop it, since the shapes of q and k already say how heads are grouped",
        "dropout dropout_p": "drop it, since attnd computes inference only",
    }.items()
    for name in names.split()
}


def check_name(name: str, schema: RouteSchema[Any] = ATTENTION) -> None:
    if name in schema.option_names:
        return
    if name in (tensors := schema.tensors or ()):
        raise invalid(f"{name} came as text, but is a tensor: send it with the other tensors in the body")
    known = (*tensors, *schema.model.model_fields)
    advice = _ADVICE.get(name.lower()) if schema is ATTENTION else None
    raise unknown_name(name, known, advice if known else "drop it, since this route takes no options")


def unknown_name(
    name: str, known: Collection[str], advice: str | None = None, where: str = ""
) -> ServiceError:
    if advice is None:
        close = difflib.get_close_matches(name[:64].strip().lower(), known, n=1)
        listed = f"{'the only one is' if len(known) == 1 else 'the names are'} {', '.join(known)}"
        advice = f"did you mean {close[0]}?" if close else listed
    return invalid(f"{shown(name)}{where} is not a known name: {advice}")


def query_pairs(query: bytes) -> list[tuple[str, str]]:
    pairs = parse_qsl(query.decode(errors="replace"), keep_blank_values=True)
    seen = set()
    for name, _ in pairs:
        if name in seen:
            raise invalid(
                f"{shown(name)} appears twice in the query string: write a list as JSON, like [3,5]"
            )
        seen.add(name)
    return pairs


def from_text(pairs: Iterable[tuple[str, str]], schema: RouteSchema[Any] = ATTENTION) -> dict[str, Any]:
    """Text that fits no type stays text, for `validate` to refuse."""
    options = {}
    for name, raw in pairs:
        text = raw.strip()
        if name in _VERBATIM:
            check_name(name, schema)
            options[name] = raw
        # A blank spec is how a form says "none". A bare `?return_lse` means something, so it is refused.
        elif text != "null" and (text or name not in ("mask", "bias")):
            check_name(name, schema)
            options[name] = _value(name, text)
    return options


def validate(given: dict[str, Any], schema: RouteSchema[M] = ATTENTION) -> M:  # type: ignore[assignment]
    try:
        return schema.model.model_validate(given)
    except ValidationError as error:
        name, *inside = error.errors(include_url=False)[0]["loc"]
    right = schema.model.model_fields[str(name)].description
    if name not in given:
        raise invalid(f"{name} is missing, but must be {right}")
    value = given[str(name)]
    if name in ("mask", "bias"):
        (parse_mask if name == "mask" else parse_bias)(value)  # its refusal says more than pydantic's
    came = f"holds {shown(value[inside[0]])}" if inside and type(inside[0]) is int else f"is {shown(value)}"
    raise invalid(f"{name} {came}, but must be {right}")


def _value(name: str, text: str) -> Any:
    if name.startswith("return_") or name == "recovered":
        return _FLAGS.get(text.lower(), text)
    if name in _STRINGS and not text.startswith('"'):
        return text
    try:
        if text.startswith(("[", "{", '"')) or text.isdigit():
            return json.loads(text, parse_float=parse_number, object_pairs_hook=without_repeats)
        return float(text) if name in _FRACTIONS else parse_number(text)
    except (ValueError, RecursionError):
        return text
