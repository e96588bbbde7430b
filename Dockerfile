# `make env` in an image, for CPUs and NVIDIA GPUs. The image has not been built: see docs/gpu.md.
FROM debian:bookworm-slim
# g++ builds the CPU kernels. Triton needs it too, with Python's headers, when it first runs on a GPU.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates g++ make python3 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /opt/mmgvt
# The stack first, so that a change of the code does not install it again.
COPY Makefile requirements.txt requirements-dev.txt ./
COPY envs envs
COPY mmcv_stand_in mmcv_stand_in
RUN UV_NO_CACHE=1 make .envs/current/.stack
COPY . .
RUN make env
ENV PATH=/opt/mmgvt/.envs/current/bin:$PATH NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["mmgvt", "doctor"]
