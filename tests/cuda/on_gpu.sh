#!/usr/bin/env bash
# Everything that needs a real GPU, straight from the checkout: on_gpu.sh [FOLDER FOR THE RESULTS] [STEP ...]
# The steps are doctor, tests, sanitizer, profile and benchmark; by default, all of them.
# It needs torch, CuPy, numba-cuda, pyarrow and pytest. cuDF, Dask and NVIDIA's tools are used if they are there.
set -uo pipefail
cd "$(dirname "$0")/../.."
out=${1:-build/gpu}
steps=("${@:2}")
[ ${#steps[@]} -gt 0 ] || steps=(doctor tests sanitizer profile benchmark)
mkdir -p "$out"
export PYTHONPATH=.:kernels${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

has() { command -v "$1" >/dev/null || { echo "$1 is not on PATH, so this step did not run." && false; }; }

doctor() { python -m gpuload doctor --require-gpu; }

tests() { python -m pytest -q -rs -m gpu tests/gpu; }

sanitizer() {
  has compute-sanitizer || return 0
  # torch's cache would hide a write past the end of one buffer inside a larger one.
  export PYTORCH_NO_CUDA_MEMORY_CACHING=1
  local check=(compute-sanitizer --error-exitcode 1 --report-api-errors no)
  "${check[@]}" --tool memcheck python -m gpuload doctor --only kernel &&
    "${check[@]}" --tool memcheck python -m gpuload doctor --only pyarrow &&
    "${check[@]}" --tool racecheck python -m gpuload doctor --only pack_scalars
}

profile() {
  has ncu || return 0
  ncu --clock-control none --kernel-name regex:gpuload_kernels --kernel-name-base mangled \
    --section SpeedOfLight --section Occupancy --print-summary per-kernel \
    python -m benchmarks --suites gpu-stages --workloads clicks tokens --repeats 1
  return 0 # the profiler slows everything, so missed targets say nothing here
}

benchmark() { python -m benchmarks --suites gpu-stages gpu-epochs --repeats 5 --json "$out/benchmarks.json"; }

status=0
for step in "${steps[@]}"; do
  [[ $step =~ ^(doctor|tests|sanitizer|profile|benchmark)$ ]] || { echo "There is no step '$step'." >&2 && exit 2; }
  "$step" 2>&1 | tee "$out/$step.txt" || status=1
done
exit $status
