"""LitServe with its batching on, safetensors bodies and SDPA."""

import sys
from io import BytesIO
from typing import Annotated, Any

import litserve
from fastapi import Depends, Request, Response

MEDIA_TYPE = "application/x-safetensors"


async def read_body(request: Request) -> BytesIO:
    """Not bytes: LitServe formats each request for a debug line, even with that level off."""
    return BytesIO(await request.body())


class Attention(litserve.LitAPI):  # type: ignore[misc]
    def setup(self, device: str) -> None:
        from benchmarks.serving.peers.padded import Model  # only the workers need torch

        self.model = Model(device)

    def decode_request(self, request: Annotated[BytesIO, Depends(read_body)]) -> Any:
        return self.model.decode(request.getvalue())

    def batch(self, inputs: list[Any]) -> list[Any]:
        return inputs

    def predict(self, batch: list[Any]) -> list[Any]:
        return self.model.attend(batch)

    def unbatch(self, output: list[Any]) -> list[Any]:
        return output

    def encode_response(self, output: Any) -> Response:
        return Response(self.model.encode(output), media_type=MEDIA_TYPE)


if __name__ == "__main__":
    port, device, batch_size, batch_timeout, workers, api_servers = sys.argv[1:]
    api = Attention(
        max_batch_size=int(batch_size), batch_timeout=float(batch_timeout), api_path="/v1/attention"
    )
    server = litserve.LitServer(
        api,
        accelerator=device,
        devices=1,
        workers_per_device=int(workers),
        healthcheck_path="/health/ready",
        fast_queue=True,
    )
    server.run(
        host="127.0.0.1",
        port=int(port),
        num_api_servers=int(api_servers),
        log_level="warning",
        generate_client_file=False,
    )
