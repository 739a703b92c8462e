# The benchmark, and Dask's scheduler and workers. From the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t gpuload:cpu .
#   docker run --rm --user "$(id -u)" -v "$PWD/results:/results" gpuload:cpu
# The target `cuda` adds cuDF, and runs the GPU benchmark with `--gpus all`. CUDA itself comes as wheels, so one base
# serves both: any glibc image with Python 3.11 and its venv module.
ARG BASE=docker.io/library/python:3.11.11-slim-bookworm

FROM ${BASE} AS base
# The folders are open to all, so that any --user can write to them. So are new volumes that are mounted there.
RUN python3 -m venv /opt/venv \
    && useradd --uid 1000 --create-home gpuload \
    && install -d -m 1777 /data /results
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 USER=gpuload
# numba's cache is for one model of processor. With a class of them named instead, the kernels that are compiled here
# serve every host. On Arm, pass --build-arg PROCESSOR=neoverse-n1.
ARG PROCESSOR=x86-64-v3
ENV NUMBA_CACHE_DIR=/opt/numba NUMBA_CPU_NAME=$PROCESSOR NUMBA_CPU_FEATURES=""
WORKDIR /opt/gpuload

FROM base AS cpu
ARG TORCH_CPU_WHEELS=https://download.pytorch.org/whl/cpu/torch/
COPY docker/cpu.txt ./
RUN pip install --no-deps --find-links "$TORCH_CPU_WHEELS" -r cpu.txt
COPY . .
RUN pip install --no-deps --no-build-isolation . && pip check && (umask 0 && gpuload compile)
USER 1000
CMD ["python", "-m", "benchmarks", "--data", "/data", "--json", "/results/cpu.json"]

FROM base AS cuda
COPY docker/cuda.txt ./
RUN pip install --no-deps -r cuda.txt
COPY . .
RUN pip install --no-deps --no-build-isolation . && pip check && (umask 0 && gpuload compile)
USER 1000
CMD ["python", "-m", "benchmarks", "--data", "/data", "--json", "/results/gpu.json", "--suites", "gpu-stages", "gpu-epochs"]
