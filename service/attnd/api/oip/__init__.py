"""The routers under /v2: the Open Inference Protocol, as KServe and NVIDIA's Triton clients speak it."""
