"""POST /v1/merge."""

from attnd.api import decode, encode
from attnd.api.computing import ComputingEndpoint
from attnd.api.decode import Decoded
from attnd.api.intake import take_in
from attnd.engine.arena import Block
from attnd.engine.client import Submission, Timing
from attnd.engine.queue import Lease

PATH = "/v1/merge"


class MergeEndpoint(ComputingEndpoint):
    async def _decode(self, lease: Lease, body: Block, query: bytes) -> Decoded:
        job: Decoded = await take_in(self._service, lease, body, query, decode.merge)
        return job

    def _submit(self, lease: Lease, job: Decoded, answer: encode.Answer) -> Submission[Timing]:
        return self._service.engine.submit_merge(lease, job.inputs, answer.outputs, job.refs)
