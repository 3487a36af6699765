"""Transformers: the attention implementation "attnd", and a cache that stays on the server."""

from attnd.hf.attention import register
from attnd.hf.cache import EncoderDecoderServerCache, ServerCache

__all__ = ["EncoderDecoderServerCache", "ServerCache", "register"]
