"""POST /v1/attention."""

from time import perf_counter

from attnd.api import accept, cache_ids, decode, encode
from attnd.api.computing import Answered, ComputingEndpoint, Request, result_for
from attnd.api.decode import Decoded, Step
from attnd.api.intake import take_in
from attnd.api.service import Service
from attnd.api.shortcut import Shortcut
from attnd.api.steps import Sighting, Steps
from attnd.engine.arena import Block
from attnd.engine.client import Submission, Timing
from attnd.engine.messages import CacheCall
from attnd.engine.queue import Lease
from attnd.errors import too_much_work
from attnd.wire import json_reader
from attnd.wire.safetensors import MEDIA_TYPE as BINARY

PATH = "/v1/attention"


class AttentionEndpoint(ComputingEndpoint):
    def __init__(self, service: Service) -> None:
        super().__init__(service)
        self._steps, self._shortcut = Steps(self._arena), Shortcut(service)

    async def _answer(self, request: Request) -> Answered:
        lease, connection, body, query, accepted, _ = request
        seen = self._steps.sight(body, query)
        is_plain = seen and accept.choose(accepted, BINARY, json_reader.MEDIA_TYPE) == BINARY
        if seen and is_plain and not connection.lost and (sent := self._shortcut.submit(lease, seen)):
            decoded = perf_counter()
            return sent[1], BINARY, decoded, await result_for(connection, sent[0]), perf_counter()
        job = await self._decode(lease, body, query, seen)
        if not (seen and is_plain and job.problem):
            return await self._run(request, job)
        max_work = self._max_work(job.problem.dtype)
        answered = await self._run(request, job)
        self._shortcut.remember(seen, job, max_work)
        return answered

    async def _decode(self, lease: Lease, body: Block, query: bytes, seen: Sighting | None) -> Decoded:
        job = self._steps.recall(seen) if seen else None
        if job is None:
            job = await take_in(self._service, lease, body, query, decode.attention)
            if seen:
                self._steps.remember(seen, job)
        self._check_limits(job)
        return job

    def _check_limits(self, job: Decoded) -> None:
        assert job.problem is not None
        if isinstance(job.problem, Step):
            cache_ids.require_local(self._service.replica, job.problem.caches)
        elif job.work > (limit := self._max_work(job.problem.dtype)):
            raise too_much_work(job.work, limit)

    def _submit(self, lease: Lease, job: Decoded, answer: encode.Outputs) -> Submission[Timing]:
        engine, problem = self._service.engine, job.problem
        assert problem is not None
        if not isinstance(problem, Step):
            return engine.submit(lease, problem, job.inputs, answer.outputs, job.refs or None, job.shared)
        max_work = self._max_work(problem.dtype)
        call = CacheCall(problem.problem, problem.caches, problem.layer, problem.positions, max_work)
        return engine.submit_cached(
            lease, call, job.inputs, answer.outputs, job.refs, answer.make_room, job.shared
        )

    def _max_work(self, dtype: str) -> int:
        device = "cpu" if dtype == "float64" else self._service.engine.require_ready().device
        return self._service.settings.flops_limit(device)
