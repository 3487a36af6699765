"""The protocol's models. Those of the regions' requests check them; the others are for /openapi.json."""

from pydantic import BaseModel, Field, NonNegativeInt, RootModel

from attnd.parsing.schemas import Flags, Model, Numbers, Strict

Parameters = dict[str, str | int | float | bool]


class SystemRegionRequest(Strict):
    key: str = Field(description='the name that shm_open was given, such as "/tensors"')
    offset: NonNegativeInt | None = Field(None, description="an integer from 0 (the default) up, in bytes")
    byte_size: int = Field(gt=0, description="an integer from 1 up")


class RawHandle(Strict):
    b64: str = Field(pattern="^[A-Za-z0-9+/]{86}==$")


class CudaRegionRequest(Strict):
    raw_handle: RawHandle = Field(description='{"b64": ...} with the 64 bytes of a cudaIpcMemHandle_t')
    device_id: NonNegativeInt = Field(description="an integer from 0 up: the GPU, as the server numbers it")
    byte_size: int = Field(gt=0, description="an integer from 1 up")


class RegionStatus(Model):
    name: str
    byte_size: int
    key: str | None = Field(None, description="Of system memory.")
    offset: int | None = Field(None, description="Of system memory.")
    device_id: int | None = Field(None, description="Of CUDA memory.")


class RegionList(RootModel[list[RegionStatus]]):
    pass


class InferTensor(Strict):
    name: str
    datatype: str = Field(description="FP32, FP16, BF16, FP64, BOOL, or an integer type such as INT64.")
    shape: list[NonNegativeInt]
    data: Numbers | Flags | None = Field(
        None, description="Row-major; unless the parameters say where it is."
    )
    parameters: Parameters | None = Field(
        None, description="binary_data_size; or shared_memory_region, _offset and _byte_size."
    )


class RequestedOutput(Strict):
    name: str = Field(description="out, lse or probs.")
    parameters: Parameters | None = Field(
        None, description="binary_data; or shared_memory_region, _offset and _byte_size."
    )


class InferRequest(Strict):
    id: str | None = None
    model_name: str | None = Field(None, description="If it is given, the one in the path.")
    model_version: str | None = Field(None, description="If it is given, 1.")
    parameters: Parameters | None = Field(
        None, description="The options of /v1/attention, with lists and objects as JSON text."
    )
    inputs: list[InferTensor]
    outputs: list[RequestedOutput] | None = None

    model_config = Strict.model_config | {
        "json_schema_extra": {
            "examples": [
                {
                    "parameters": {"mask": "causal"},
                    "inputs": [
                        {"name": name, "datatype": "FP32", "shape": [2, 2], "data": [1, 0, 0, 1]}
                        for name in "qkv"
                    ],
                }
            ]
        }
    }


class InferAnswer(Model):
    model_name: str
    model_version: str
    id: str | None = None
    outputs: list[InferTensor]


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


class TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]
