"""Implementations of Transformers' `Cache` that keep the keys and values on the server."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from transformers import PreTrainedConfig
from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache

from attnd.client import Cache as ClientCache
from attnd.client import CacheNotFound, Client, InvalidRequest
from attnd.hf import attention, dynamic, local_state, prompts, saving, steps
from attnd.hf.cache_layer import KV_KINDS, CacheLayer, on_server
from attnd.hf.folder import Folder
from attnd.hf.sequences import SequenceCaches


class _Closing:
    def reset(self) -> None: ...

    def close(self) -> None:
        """Frees the server's memory now, not at garbage collection. The cache is then empty."""
        self.reset()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class ServerCache(Cache, _Closing, steps.Transactional):
    """For a decoder whose `attn_implementation` is attnd. `client` defaults to the registered one.

    With `windows`, a sliding or chunked layer drops its old tokens, and `crop` can then go back only so far.
    """

    layers: list[Any]  # a `CacheLayer` for each that has keys and values, and else Transformers' own

    def __init__(
        self,
        config: PreTrainedConfig,
        client: Client | None = None,
        *,
        ttl_seconds: float | None = None,
        windows: bool = False,
    ) -> None:
        if not isinstance(windows, bool):
            raise InvalidRequest(
                f"windows is {windows!r:.60}, but must be True or False: config has their sizes"
            )
        if getattr(config, "is_encoder_decoder", False):
            raise InvalidRequest("the model has an encoder and a decoder: use EncoderDecoderServerCache")
        self._begin(_sequences(config, client, ttl_seconds, windows), config)

    @classmethod
    def from_dynamic(
        cls,
        cache: DynamicCache,
        config: PreTrainedConfig,
        client: Client | None = None,
        *,
        attention_mask: torch.Tensor | None = None,
        ttl_seconds: float | None = None,
        windows: bool = False,
    ) -> Self:
        """Uploads `cache`, and leaves it unchanged. The padding in `attention_mask` is not sent."""
        if not isinstance(cache, DynamicCache):
            raise InvalidRequest(f"cache is a {type(cache).__name__}, but must be a DynamicCache")
        with cls(config, client, ttl_seconds=ttl_seconds, windows=windows)._closed_on_error() as made:
            made._shortest = dynamic.upload(cache, made.layers, attention_mask)
        return made

    @classmethod
    def from_name(
        cls, name: str, config: PreTrainedConfig, client: Client | None = None, *, replica: str | None = None
    ) -> Self:
        """Forks the prompt that this or another process has published under `name`."""
        with cls(config, client)._closed_on_error() as made:
            prompts.fork(name, replica, made._sequences, made.layers)
        return made

    def publish(self, name: str) -> ClientCache:
        """Forks the one sequence under `name`. That fork stays until it is deleted or expires."""
        self._require_whole()
        if self._shortest:
            raise InvalidRequest(
                "the cache was made from a DynamicCache that had dropped tokens, but a named prompt must "
                "have all: run the prompt with a ServerCache"
            )
        return prompts.publish(name, self._sequences, self.layers)

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        config: PreTrainedConfig,
        client: Client | None = None,
        *,
        device: torch.device | str = "cpu",
    ) -> Self:
        """Uploads a folder that `save` wrote, to any server. A hybrid model's state goes to `device`."""
        with cls(config, client)._closed_on_error() as made:
            made._shortest = saving.load(
                Folder(folder), config.model_type, made._sequences, made.layers, device
            )
        return made

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the cache to `folder`. An earlier save there stays whole until this one is."""
        self._require_whole()
        saving.save(Folder(folder), self._config.model_type, self._shortest, self._sequences, self.layers)

    @contextmanager
    def _closed_on_error(self) -> Iterator[Self]:
        try:
            yield self
        except BaseException:
            self.close()
            raise

    @classmethod
    def _wrap(cls, sequences: SequenceCaches, config: PreTrainedConfig) -> Self:
        cache = cls.__new__(cls)
        cache._begin(sequences, config)
        return cache

    def _begin(self, sequences: SequenceCaches, config: PreTrainedConfig) -> None:
        steps.install()
        self._sequences, self._config = sequences, config
        self._shortest = 0  # for `crop`: a sliding window had dropped tokens before they were uploaded
        own = enumerate(DynamicCache(config=config).layers)
        self._unused = {index: layer for index, layer in own if type(layer).__name__ not in KV_KINDS}
        super().__init__(layers=self._new_layers())

    def _new_layers(self) -> list[Any]:
        return [
            local_state.copied(self._unused[n]) if n in self._unused else CacheLayer(self._sequences, n)
            for n in range(self._sequences.layers)
        ]

    def _local_states(self) -> dict[int, Any]:
        return {n: self.layers[n] for n, layer in self._unused.items() if local_state.holds_state(layer)}

    def __repr__(self) -> str:
        return f"<ServerCache at {self._sequences.client.url}: {self.get_seq_length()} tokens>"

    @property
    def caches(self) -> list[ClientCache]:
        """The client's cache handles: one for each sequence, and for each KV shape if layers differ."""
        return [cache for caches in self._sequences.by_shape.values() for cache in caches]

    def reset(self) -> None:
        self.layers[:] = self._new_layers()
        self._shortest = 0
        self._sequences.clear()

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number takes that many tokens off the end. A positive one is the length to keep."""
        if not (count := int(tokens_to_remove)) and not self._local_states():
            return
        longest = self._stored_mask()
        length = count if count > 0 else max(longest.shape[1] + count, 0)
        if length < self._shortest:
            raise InvalidRequest(
                f"tokens_to_remove leaves {length} tokens, but must leave at least {self._shortest}: the "
                "DynamicCache that this cache was made from had dropped the tokens before its window"
            )
        removed = max(longest.shape[1] - length, 0)
        states = {n: local_state.cropped(layer, removed) for n, layer in self._local_states().items()}
        self._sequences.truncate(longest[:, :length].sum(1).tolist())
        for layer in on_server(self.layers).values():
            layer.stored = layer.stored[:, :length]
        for index, state in states.items():
            self.layers[index] = state

    def recover(self) -> int:
        """After `CacheRecovered`, goes back to the tokens that the server still has, and returns how many.

        `generate`, given the whole conversation, then computes the rest again.
        """
        layers = {n: layer for n, layer in on_server(self.layers).items() if layer.shape}
        shapes = {layer.shape for layer in layers.values() if layer.shape}
        # One sequence may be lost whole, and a window or a hybrid model's own state may not go back so far.
        with suppress(CacheNotFound, InvalidRequest):
            held = self._sequences.recover({s: [n for n in layers if layers[n].shape == s] for s in shapes})
            stored = self._stored_mask()
            length = int((stored.cumsum(1) <= np.array(held)[:, None]).all(0).sum())
            if length == stored.shape[1] or (length and not self._local_states()):
                self.crop(length)
                return length
        self.reset()
        return 0

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: torch.Tensor | Sequence[int]) -> None:
        """An index that is repeated forks its sequence, and one that is left out deletes it."""
        if batch := len(self._stored_mask()):
            self._select(self, torch.arange(batch)[torch.as_tensor(indices).cpu()].tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select(self, np.arange(len(self._stored_mask())).repeat(repeats).tolist())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Forks every sequence. The copy shares the server's pages until either cache appends."""
        own = self._sequences
        fork = self._wrap(
            SequenceCaches(own.client, own.layers, own.windows, own.ttl_seconds, own.drops_tokens),
            self._config,
        )
        fork._select(self, list(range(len(self._stored_mask()))))
        return fork

    def __reduce__(self) -> tuple[Any, ...]:
        raise InvalidRequest("a ServerCache cannot be pickled: use copy.deepcopy, or its save()")

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _checkpoint(self) -> steps.Rollback:
        self._require_whole()
        lengths = self._sequences.lengths()
        layers = [
            (local_state.copied if local_state.holds_state(it) else copy.copy)(it) for it in self.layers
        ]

        def roll_back() -> None:
            self.layers[:] = layers
            self._sequences.roll_back(lengths)

        return roll_back

    def _require_whole(self) -> None:
        self._sequences.settle()
        for layer in on_server(self.layers).values():
            layer.require_no_pending()

    def _select(self, source: "ServerCache", indices: list[int]) -> None:
        self._sequences.select(source._sequences, indices)
        self._shortest = source._shortest
        for index, state in source._local_states().items():
            self.layers[index] = state if source is self else local_state.copied(state)
            self.layers[index].reorder_cache(torch.tensor(indices, dtype=torch.long))
        for index, origin in on_server(source.layers).items():
            if origin.is_initialized:
                layer = self.layers[index]
                layer.stored, layer.empty, layer.is_initialized = origin.stored[indices], origin.empty, True
                layer.shape = origin.shape

    def _stored_mask(self) -> Any:
        """Raises if the cache holds a part of a step. Returns the longest layer's `stored` mask."""
        self._require_whole()
        return max(
            (layer.stored for layer in on_server(self.layers).values()), key=lambda stored: stored.shape[::-1]
        )


class EncoderDecoderServerCache(EncoderDecoderCache, _Closing, steps.Transactional):
    """Like `ServerCache`. The cross-attention keys and values are sent once, and stay there too."""

    def __init__(
        self, config: PreTrainedConfig, client: Client | None = None, *, ttl_seconds: float | None = None
    ) -> None:
        new_sequences, whole = partial(_sequences, config, client, ttl_seconds), config

        class Half(ServerCache):
            """T5Gemma rebuilds the cross-attention half from its class, so the class holds the client."""

            def __init__(self, config: object = None, offloading: bool = False) -> None:
                if offloading:
                    raise InvalidRequest("offloading is True, but the cache is on the server: drop it")
                self._begin(new_sequences(), whole)

        super().__init__(Half(), Half())

    def check_dynamic_cache(self, method: str) -> None:
        """Allows crop and batch selection, which the base class limits to a DynamicCache."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _checkpoint(self) -> steps.Rollback:
        halves: Any = self.self_attention_cache, self.cross_attention_cache
        rollbacks, is_updated = [half._checkpoint() for half in halves], dict(self.is_updated)

        def roll_back() -> None:
            self.is_updated = is_updated
            for each in rollbacks:
                each()

        return roll_back


def _sequences(
    config: PreTrainedConfig, client: Client | None, ttl_seconds: float | None, drops_tokens: bool = False
) -> SequenceCaches:
    if not isinstance(config, PreTrainedConfig):
        raise InvalidRequest(
            f"config is a {type(config).__name__}, but must be the model's: pass model.config"
        )
    name = config.get_text_config(decoder=True)._attn_implementation or attention.NAME
    if name not in attention.clients:
        raise InvalidRequest(
            f'the model\'s attn_implementation is "{name}", but must be one that attnd.hf.register has added'
        )
    if not isinstance(client := client or attention.clients[name], Client):
        raise InvalidRequest("a ServerCache needs an attnd.Client: pass one to it, or to attnd.hf.register")
    layers = DynamicCache(config=config).layers
    kinds = {type(layer).__name__ for layer in layers}
    if kinds and kinds <= {local_state.KIND, "DummyLayer"}:
        raise InvalidRequest("the model has no layer with keys and values for the server: use a DynamicCache")
    if other := kinds - {*KV_KINDS, local_state.KIND, "DummyLayer"}:
        raise InvalidRequest(
            f"the model's cache has a {min(other)}, but the server holds only keys and values: "
            "use a DynamicCache"
        )
    # T5's config counts the encoder's layers as `num_hidden_layers`.
    count = getattr(config, "num_decoder_layers", None) or len(layers)
    windows = {n: layer.sliding_window for n, layer in enumerate(layers) if hasattr(layer, "sliding_window")}
    return SequenceCaches(client, count, windows, ttl_seconds, drops_tokens)
