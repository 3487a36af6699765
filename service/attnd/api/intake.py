"""Decodes a body of tensors where that holds nobody up: on the event loop, or in a codec process."""

from typing import Any

from attnd.api import decode
from attnd.api.service import Service
from attnd.engine.arena import Block
from attnd.engine.commands import FindTensors
from attnd.engine.queue import Lease
from attnd.errors import ServiceError


async def take_in(
    service: Service,
    lease: Lease,
    body: Block,
    query: bytes,
    decoder: decode.Decoder,
    room_bytes: int | None = None,
) -> Any:
    """What `decoder` returns, which has `inputs`. It needs `room_bytes` at most, if not `room_needed`."""
    try:
        return await _decode(service, lease, body, query, decoder, room_bytes)
    except ServiceError as error:
        ids = error.fields.get("ids")
        if error.code == "ref_not_found" and isinstance(ids, list):
            await service.engine.ask(lease, FindTensors(ids)).result  # its error lists only the missing
        raise


async def _decode(
    service: Service, lease: Lease, body: Block, query: bytes, decoder: decode.Decoder, room_bytes: int | None
) -> Any:
    arena = service.queue.arena
    try:
        return decode.decode_quickly(arena, body, query, lease.take, decoder)
    except decode.Slow:
        pass
    async with service.codecs.acquire() as codec:
        room = lease.take(room_bytes or decode.room_needed(arena, body))
        job = await codec.call(decode.decode_slowly, body, query, room, decoder)
    if room.size:
        ends = (slot.offset + slot.size - room.offset for slot in job.inputs.values())
        lease.shrink(room, max((end for end in ends if 0 <= end <= room.size), default=0))
    return job
