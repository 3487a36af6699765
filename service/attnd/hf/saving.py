"""Saves a `ServerCache` to a `Folder`, and loads it: the server's exports, and what only the client knows."""

from typing import Any

import safetensors.torch
import torch
from pydantic import BaseModel, NonNegativeInt

from attnd.client import InvalidRequest
from attnd.hf import local_state
from attnd.hf.cache_layer import on_server
from attnd.hf.folder import Folder
from attnd.hf.sequences import KVShape, SequenceCaches


class Description(BaseModel):
    """The metadata of the state file."""

    model_type: str
    shortest: NonNegativeInt
    exports: list[list[str]]  # checksums: for each KV shape, one for each sequence
    layers: list[NonNegativeInt | None]  # each layer's index in `exports`, if it has keys and values


def save(
    folder: Folder, model_type: str, shortest: int, sequences: SequenceCaches, layers: list[Any]
) -> None:
    folder.prepare()
    shapes = [shape for shape, caches in sequences.by_shape.items() if caches]
    description = Description(
        model_type=model_type,
        shortest=shortest,
        exports=[[folder.add(cache.export) for cache in sequences.by_shape[shape]] for shape in shapes],
        layers=[None] * len(layers),
    )
    tensors: dict[str, torch.Tensor] = {}
    length = max(layer.get_seq_length() for layer in on_server(layers).values())
    for index, layer in enumerate(layers):
        if local_state.holds_state(layer):
            tensors |= local_state.tensors(layer, index, length)
        elif getattr(layer, "shape", None) in shapes:
            description.layers[index] = shapes.index(layer.shape)
            tensors[f"stored.{index}"] = torch.from_numpy(layer.stored.copy())
    metadata = {"description": description.model_dump_json()}
    state = folder.add(lambda path: path.write_bytes(safetensors.torch.save(tensors, metadata)))
    folder.commit(state, (checksum for group in description.exports for checksum in group))


def load(
    folder: Folder, model_type: str, sequences: SequenceCaches, layers: list[Any], device: torch.device | str
) -> int:
    """Fills `sequences` and `layers`, which are empty. Returns the length that `crop` must leave."""
    description, tensors = _read_state(folder)
    if (description.model_type, len(description.layers)) != (model_type, len(layers)):
        raise InvalidRequest(
            f"the cache in {folder.path} was saved from a {description.model_type!r:.60} model of "
            f"{len(description.layers)} layers, but config is of a {model_type!r} model of {len(layers)}"
        )
    remote = on_server(layers)
    for index, (layer, place) in enumerate(zip(layers, description.layers, strict=True)):
        has_state = local_state.holds_state(layer)
        if has_state != (f"length.{index}" in tensors) or (place is not None and index not in remote):
            raise InvalidRequest(
                f"layer {index} of the cache in {folder.path} is of another kind than config's"
            )
        if has_state:
            local_state.restore(layer, index, tensors, device)
    files = [[folder.verified(checksum) for checksum in group] for group in description.exports]
    shapes: dict[int, KVShape] = {}
    replica = None  # one call uses all the caches, so they go where the first went
    for number, group in enumerate(files):
        for file in group:
            cache = sequences.client.import_cache(file, replica=replica)
            shapes[number], replica = sequences.adopt(cache), cache.replica
    for index, place in enumerate(description.layers):
        if place is None:
            continue
        stored = tensors.get(f"stored.{index}")
        if place not in shapes or stored is None or (stored.dtype, stored.ndim) != (torch.bool, 2):
            raise folder.damaged(f"layer {index} lacks its exports or its mask")
        caches = sequences.by_shape[shapes[place]]
        if [cache.lengths[index : index + 1] for cache in caches] != stored.sum(1, keepdim=True).tolist():
            raise folder.damaged(f"the exports and the mask of layer {index} differ in length")
        layers[index].adopt(shapes[place], stored.numpy())
    return description.shortest


def _read_state(folder: Folder) -> tuple[Description, dict[str, torch.Tensor]]:
    path = folder.verified(folder.root())
    try:
        with safetensors.safe_open(path, "pt") as file:
            description = Description.model_validate_json((file.metadata() or {}).get("description", ""))
        return description, safetensors.torch.load(path.read_bytes())
    except (safetensors.SafetensorError, ValueError) as error:
        raise folder.damaged(f"{path.name} is not a state file") from error
