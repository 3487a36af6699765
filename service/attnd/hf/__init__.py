"""Transformers: the attention implementation "attnd", and a cache that stays on the server."""

from importlib.util import find_spec

if not find_spec("transformers"):
    raise ModuleNotFoundError("attnd.hf needs Transformers: install the extra attnd[hf]", name="transformers")

from attnd.hf.attention import register
from attnd.hf.cache import EncoderDecoderServerCache, ServerCache

__all__ = ["EncoderDecoderServerCache", "ServerCache", "register"]
