#!/usr/bin/env bash
# Everything that needs a real GPU, straight from the checkout: on_gpu.sh [FOLDER FOR THE RESULTS]
# It needs torch, CuPy, numba-cuda and pyarrow. cuDF and compute-sanitizer are used if they are there.
set -uo pipefail
cd "$(dirname "$0")/../.."
out=${1:-build/gpu}
mkdir -p "$out"
export PYTHONPATH=.:kernels
status=0

nvidia-smi | tee "$out/nvidia-smi.txt"
python -m tests.cuda.compare 2>&1 | tee "$out/compare.txt" || status=1
if command -v compute-sanitizer >/dev/null; then
  for tool in memcheck racecheck; do
    # torch's cache would hide a write past the end of one buffer inside a larger one.
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$tool" --error-exitcode 1 \
      python -m tests.cuda.compare 2>&1 | tee "$out/$tool.txt" || status=1
  done
else
  echo "compute-sanitizer is not on PATH, so it did not run." | tee "$out/memcheck.txt"
fi
python -m benchmarks --suites gpu --repeats 3 --json "$out/benchmarks.json" || status=1
exit $status
