"""LitServe's model: a batch is padded to its longest, and goes through SDPA once with all its masks."""

import json
from collections import defaultdict
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

FAR = 1 << 30
NAMED_BANDS = {"n": (FAR, FAR), "b": (FAR, 0)}


class Item(NamedTuple):
    qkv: tuple[Tensor, ...]  # each [tokens, heads, d]
    band: tuple[int, ...]  # the keys that a row sees to its left and right


class Model:
    def __init__(self, device: str) -> None:
        self._device = device
        torch.set_num_threads(1)  # there are several workers, and the copies are small
        torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for each new length
        qkv = (torch.zeros(16, 8, 64, dtype=torch.bfloat16),) * 3
        for band in *NAMED_BANDS.values(), (3, 0):  # loads the kernels before the server is ready
            for count in 1, 2:
                self.attend([Item(qkv, band)] * count)

    def decode(self, body: bytes) -> Item:
        tensors = safetensors.torch.load(body)
        mask = json.loads(body[8 : 8 + int.from_bytes(body[:8], "little")])["__metadata__"]["mask"]
        band = NAMED_BANDS.get(mask) or tuple(map(int, mask.removeprefix("b:").split(",")))
        return Item(tuple(tensors[name][0] for name in "qkv"), band)

    def encode(self, out: Tensor) -> bytes:
        return safetensors.torch.save({"out": out[None]})

    @torch.inference_mode()
    def attend(self, items: list[Item]) -> list[Tensor]:
        groups = defaultdict(list)
        outs: dict[int, Tensor] = {}
        for index, item in enumerate(items):
            groups[item.qkv[0].shape[1:], item.qkv[0].dtype].append(index)
        for indexes in groups.values():
            group = [items[index] for index in indexes]
            plain = len(group) == 1 and group[0].band in NAMED_BANDS.values()
            outs.update(zip(indexes, [self._alone(group[0])] if plain else self._padded(group), strict=True))
        return [outs[index] for index in range(len(items))]

    def _alone(self, item: Item) -> Tensor:
        """With no mask tensor, SDPA takes its fastest kernel."""
        q, k, v = (x.to(self._device).transpose(0, 1)[None] for x in item.qkv)
        return sdpa(q, k, v, is_causal=item.band[1] == 0)[0].transpose(0, 1).contiguous().cpu()

    def _padded(self, items: list[Item]) -> list[Tensor]:
        """Only real tokens cross to the device and back. Padding and masks are made there."""
        device, lengths = self._device, [len(item.qkv[0]) for item in items]
        longest, (_, heads, size) = -(-max(lengths) // 16) * 16, items[0].qkv[0].shape  # SDPA aligns its mask
        packed = torch.empty(
            3 * sum(lengths), heads, size, dtype=items[0].qkv[0].dtype, pin_memory=device != "cpu"
        )
        torch.cat([item.qkv[part] for part in range(3) for item in items], out=packed)
        real = (torch.arange(longest) < torch.tensor(lengths)[:, None]).flatten().nonzero()[:, 0].to(device)
        table = torch.tensor([(n, *item.band) for n, item in zip(lengths, items, strict=True)], device=device)
        length, left, right = table.T[:, :, None, None, None]

        padded = torch.zeros(3, len(items) * longest, heads, size, dtype=packed.dtype, device=device)
        padded[:, real] = packed.to(device, non_blocking=True).view(3, -1, heads, size)
        q, k, v = padded.view(3, len(items), longest, heads, size).transpose(2, 3)
        keys = torch.arange(longest, device=device)
        ahead = keys - keys[:, None]
        out = sdpa(q, k, v, (ahead >= -left) & (ahead <= right) & (keys < length))
        return list(out.transpose(1, 2).flatten(0, 1)[real].cpu().split(lengths))
