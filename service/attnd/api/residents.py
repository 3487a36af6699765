"""The routes of resident tensors."""

from attnd.api import decode, options
from attnd.api.body import declared_size, receive_body
from attnd.api.exchange import Exchange
from attnd.api.intake import take_in
from attnd.engine.commands import DropTensor, KeepTensors


async def upload(exchange: Exchange) -> None:
    service, lease, scope = exchange.service, exchange.lease, exchange.scope
    limit = service.settings.max_body_bytes
    size = declared_size(dict(scope["headers"]), limit)
    body = await receive_body(exchange.receive, service.queue.arena, lease, size, limit, exchange.scope)
    came: decode.Upload = await take_in(service, lease, body, scope["query_string"], decode.upload)
    await exchange.ask(KeepTensors({came.ids[name]: slot for name, slot in came.inputs.items()}))
    await exchange.answer(200, {"refs": came.ids})


async def drop(exchange: Exchange) -> None:
    await exchange.fields(options.NOTHING)
    await exchange.ask(DropTensor(exchange.path_id))
    await exchange.answer(204)
