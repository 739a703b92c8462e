# The CPU benchmark. From the repository's root:
#   docker build -f docker/Dockerfile -t gpuload-bench .
#   docker run --rm gpuload-bench
ARG BASE=python:3.11-slim
FROM ${BASE}

WORKDIR /opt/gpuload
COPY pyproject.toml README.md LICENSE ./
COPY gpuload gpuload
COPY kernels kernels
COPY benchmarks benchmarks
RUN python -m pip install --no-cache-dir . torch==2.13.0 && useradd --create-home bench

USER bench
ENTRYPOINT ["python", "-m", "benchmarks", "--data", "/home/bench/data"]
