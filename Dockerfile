#   docker build --tag attnd:cuda .
#   docker build --tag attnd:cpu --target cpu .
#
# The dependencies are a layer apart from attnd, so a change to the code moves a few megabytes.

# torch brings CUDA's libraries, so the smallest CUDA image is enough. It asks for the GPU and checks the driver.
ARG CUDA_BASE=nvidia/cuda:13.0.2-base-ubuntu24.04
ARG CPU_BASE=debian:12.15-slim


FROM ${CPU_BASE} AS cpu-system
COPY deploy/image/system.sh /tmp/
RUN sh /tmp/system.sh

FROM cpu-system AS cpu-dependencies
WORKDIR /source
COPY pyproject.toml requirements.lock deploy/image/dependencies.sh ./
RUN sh dependencies.sh torch==2.13.0+cpu

FROM cpu-dependencies AS cpu-code
COPY . .
RUN /opt/attnd/bin/pip install --no-cache-dir --no-deps --root /code .

FROM cpu-system AS cpu
COPY --from=cpu-dependencies /opt/attnd /opt/attnd
COPY --from=cpu-code /code/opt/attnd /opt/attnd
COPY --chmod=644 deploy/image/health.py /opt/attnd/
ENV PATH=/opt/attnd/bin:$PATH ATTND_HOST=0.0.0.0 ATTND_DEVICE=cpu TMPDIR=/var/cache/attnd
USER 10001:10001
VOLUME /var/cache/attnd
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=2m CMD ["python", "-I", "-S", "/opt/attnd/health.py"]
ENTRYPOINT ["tini", "--", "attnd"]
CMD ["serve"]


FROM ${CUDA_BASE} AS cuda-system
COPY deploy/image/system.sh /tmp/
# Triton compiles its launchers from C at run time.
RUN sh /tmp/system.sh gcc libc6-dev libpython3-dev

FROM cuda-system AS cuda-dependencies
WORKDIR /source
COPY pyproject.toml requirements.lock deploy/image/dependencies.sh ./
# The release that the benchmarks ran on, whose default build is for CUDA 13.0. It pins Triton.
RUN sh dependencies.sh torch==2.11.0

FROM cuda-dependencies AS cuda-code
COPY . .
RUN /opt/attnd/bin/pip install --no-cache-dir --no-deps --root /code .

# Needs no GPU, and runs again only when the kernels' source or a dependency changes.
FROM cuda-dependencies AS cuda-kernels
ARG PREBUILD_FOR="sm_80 sm_90"
COPY kernels kernels
# hadolint ignore=SC2086
RUN PYTHONPATH=kernels /opt/attnd/bin/python -m attnd_kernels.prebuild /opt/attnd/kernels $PREBUILD_FOR

FROM cuda-system AS cuda
COPY --from=cuda-dependencies /opt/attnd /opt/attnd
COPY --from=cuda-kernels /opt/attnd/kernels /opt/attnd/kernels
COPY --from=cuda-code /code/opt/attnd /opt/attnd
COPY --chmod=644 deploy/image/health.py /opt/attnd/
# All that is written goes to the one volume, so the rest may be read-only.
ENV PATH=/opt/attnd/bin:$PATH ATTND_HOST=0.0.0.0 ATTND_DEVICE=cuda TMPDIR=/var/cache/attnd \
    TRITON_CACHE_DIR=/var/cache/attnd/triton ATTND_PREBUILT_KERNELS=/opt/attnd/kernels
USER 10001:10001
VOLUME /var/cache/attnd
EXPOSE 8000
# On a GPU that PREBUILD_FOR left out, a first start compiles the kernels, which takes long on few cores.
HEALTHCHECK --interval=10s --timeout=5s --start-period=20m CMD ["python", "-I", "-S", "/opt/attnd/health.py"]
# tini passes signals on, and reaps the compilers of an engine that was killed.
ENTRYPOINT ["tini", "--", "attnd"]
CMD ["serve"]
