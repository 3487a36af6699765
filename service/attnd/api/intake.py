"""Decodes a body of tensors where that holds nobody up: on the event loop, or in a codec process."""

from typing import Any

from attnd.api import decode
from attnd.api.service import Service
from attnd.engine.arena import Block
from attnd.engine.commands import FindTensors
from attnd.engine.queue import Lease
from attnd.errors import ServiceError


async def take_in(service: Service, lease: Lease, body: Block, query: bytes, decoder: decode.Decoder) -> Any:
    """What `decoder` returns, which has `inputs`."""
    try:
        return await _decode(service, lease, body, query, decoder)
    except ServiceError as error:
        ids = error.fields.get("ids")
        if error.code == "ref_not_found" and isinstance(ids, list):
            await service.engine.ask(lease, FindTensors(ids)).result  # its error lists only the missing
        raise


async def _decode(service: Service, lease: Lease, body: Block, query: bytes, decoder: decode.Decoder) -> Any:
    arena = service.queue.arena
    try:
        return decode.decode_quickly(arena, body, query, lease.take, decoder)
    except decode.Slow:
        pass
    async with service.codecs.acquire() as codec:
        room = lease.take(decode.room_needed(arena, body))
        job = await codec.call(decode.decode_slowly, body, query, room, decoder)
    if room.size:
        end = max((slot.offset + slot.size for slot in job.inputs.values()), default=room.offset)
        lease.shrink(room, end - room.offset)
    return job
