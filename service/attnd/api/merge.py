"""POST /v1/merge."""

from attnd.api import decode, encode
from attnd.api.computing import Answered, ComputingEndpoint, Request
from attnd.api.decode import Decoded
from attnd.api.intake import take_in
from attnd.engine.client import Submission, Timing
from attnd.engine.queue import Lease

PATH = "/v1/merge"


class MergeEndpoint(ComputingEndpoint):
    async def _answer(self, request: Request) -> Answered:
        job = await take_in(self._service, request.lease, request.body, request.query, decode.merge)
        return await self._run(request, job)

    def _submit(self, lease: Lease, job: Decoded, answer: encode.Outputs) -> Submission[Timing]:
        return self._service.engine.submit_merge(lease, job.inputs, answer.outputs, job.refs)
