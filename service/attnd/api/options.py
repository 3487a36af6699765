"""Options by name, and from the text of a query string or of safetensors metadata."""

import difflib
import json
from collections.abc import Collection, Iterable
from typing import Any
from urllib.parse import parse_qsl

from pydantic import ValidationError

from attnd.api.schemas import Options
from attnd.errors import ServiceError, invalid, shown
from attnd_kernels.spec.biases import parse_bias
from attnd_kernels.spec.check import TENSOR_NAMES
from attnd_kernels.spec.mask_syntax import parse_mask
from attnd_kernels.spec.parsing import parse_number

OPTION_NAMES = frozenset(Options.model_fields)

_STRINGS = ("layout", "v_layout", "dtype", "mask", "bias")  # the spec reads a mask object's JSON text itself
_FLAGS = {"true": True, "1": True, "false": False, "0": False}
_NOT_YET = ("refs", "caches", "layer", "positions", "mask_span")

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
        "attn_bias": "use bias_values",
        "window_size sliding_window window": 'use mask, such as "b:127,0" for a window of 128 keys',
        "softmax_scale sm_scale scaling": "use scale",
        "logits_soft_cap attn_logit_softcapping": "use softcap",
        "cu_seqlens cu_seqlens_q": 'use q_lens with layout "thd": lengths, not their running sum',
        "cu_seqlens_k cu_seqlens_kv": 'use kv_lens with layout "thd": lengths, not their running sum',
        "sinks s_aux": "use sink_logits",
        "return_attn_probs need_weights output_attentions": "use return_probs",
        "return_softmax_lse": "use return_lse",
        "enable_gqa": "drop it, since the shapes of q and k already say how heads are grouped",
        "dropout dropout_p": "drop it, since attnd computes inference only",
    }.items()
    for name in names.split()
}


def check_name(name: str) -> None:
    if name in OPTION_NAMES:
        return
    if name in TENSOR_NAMES:
        raise invalid(f"{name} came as text, but is a tensor: send it with the other tensors in the body")
    if name in _NOT_YET:
        raise invalid(
            f"{name} is not supported yet: this version keeps no caches or tensors between requests"
        )
    raise unknown_name(name, (*TENSOR_NAMES, *Options.model_fields), _ADVICE.get(name.lower()))


def unknown_name(name: str, known: Collection[str], advice: str | None = None) -> ServiceError:
    if advice is None:
        close = difflib.get_close_matches(name[:64].strip().lower(), known, n=1)
        advice = f"did you mean {close[0]}?" if close else f"the names are {', '.join(known)}"
    return invalid(f"{shown(name)} is not a known name: {advice}")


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


def from_text(pairs: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """Text that fits no type stays text, for `validate` to refuse."""
    options = {}
    for name, raw in pairs:
        text = raw.strip()
        # A blank spec is how a form says "none". A bare `?return_lse` means something, so it is refused.
        if text != "null" and (text or name not in ("mask", "bias")):
            check_name(name)
            options[name] = _value(name, text)
    return options


def validate(given: dict[str, Any]) -> Options:
    try:
        return Options.model_validate(given)
    except ValidationError as error:
        name, *inside = error.errors(include_url=False)[0]["loc"]
    value = given[str(name)]
    if name in ("mask", "bias"):
        (parse_mask if name == "mask" else parse_bias)(value)  # its refusal says more than pydantic's
    came = f"holds {shown(value[inside[0]])}" if inside and type(inside[0]) is int else f"is {shown(value)}"
    raise invalid(f"{name} {came}, but must be {Options.model_fields[str(name)].description}")


def _value(name: str, text: str) -> Any:
    if name.startswith("return_"):
        return _FLAGS.get(text.lower(), text)
    if name in _STRINGS and not text.startswith('"'):
        return text
    try:
        if text.startswith(("[", '"')) or text.isdigit():
            return json.loads(text, parse_float=parse_number)
        return float(text)
    except (ValueError, RecursionError):
        return text
