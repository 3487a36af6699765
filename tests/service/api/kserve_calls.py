"""Calls a server with KServe's client, and prints what came as JSON. It runs in KServe's own environment."""

import asyncio
import json
import sys

import httpx
import numpy as np
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig
from kserve.protocol.infer_type import RequestedOutput


async def main(url, tensors):
    async def infer(datatype, binary, mask="t"):
        inputs = [InferInput(name, list(np.shape(values)), datatype) for name, values in tensors.items()]
        for each in inputs:
            array = np.array(tensors[each.name], datatype.replace("FP", "float"))
            each.set_data_from_numpy(array, binary_data=binary)
        outputs = [RequestedOutput(name, {"binary_data": binary}) for name in ("out", "lse")]
        request = InferRequest("attention", inputs, parameters={"mask": mask}, request_outputs=outputs)
        response = await client.infer(url, request, "attention")
        return {output.name: output.as_numpy().tolist() for output in response.outputs}

    async with InferenceRESTClient(RESTConfig(protocol="v2")) as client:
        health = [await client.is_server_live(url), await client.is_server_ready(url)]
        health += [await client.is_model_ready(url, name) for name in ("attention", "other")]
        came = {"health": health, "json": await infer("FP32", False), "binary": await infer("FP32", True)}
        came["half"] = await infer("FP16", True)
        try:
            await infer("FP32", False, mask="wrong")
        except httpx.HTTPStatusError as error:
            came["error"] = str(error)
    print(json.dumps(came))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], json.loads(sys.argv[2])))
