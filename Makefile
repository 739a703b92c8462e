# Each target installs what it needs into a virtual environment in this folder.
PYTHON ?= python3
# By file, so that a file's cluster or trained model is made once.
PARALLEL ?= --numprocesses auto --maxprocesses 4 --dist loadfile
# Tests start many processes, and without bytecode each would compile torch's source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-types test-quick test-heavy test-slow test-libraries test-cudf test-petastorm bench compare compare-petastorm compare-prepare compare-examples

demo: .venv/ready
	.venv/bin/python examples/train_clicks.py

test: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	$(MAKE) --no-print-directory --jobs 2 test-types test-quick

test-types: .venv/ready
	.venv/bin/mypy

test-quick: .venv/ready
	.venv/bin/pytest -q $(PARALLEL) -m "not slow"

test-heavy: test-slow test-libraries

# In the small environment, which shows that clusters and ranks need no extra.
test-slow: .venv/ready
	.venv/bin/pytest -q $(PARALLEL) -m slow

# mypy again, since here it can hold our cuDF calls to pylibcudf's own stubs.
# The slowest files come first, so that no core idles at the end.
test-libraries: .venv-cuda/ready
	.venv-cuda/bin/mypy
	.venv-cuda/bin/pytest -q $(PARALLEL) --no-loadscope-reorder \
		tests/trainers tests/simulated_gpu tests/packaging tests/interop

# The oldest pylibcudf, with the whole cudf package imported beside it. That brings an older numba, with its own cache.
test-cudf: .venv-cudf/ready
	NUMBA_CACHE_DIR=$(CURDIR)/.venv-cudf/numba .venv-cudf/bin/pytest -q --with-cudf \
		tests/simulated_gpu/test_compile.py tests/simulated_gpu/test_decoding.py tests/simulated_gpu/test_functions.py \
		tests/simulated_gpu/test_compact_file.py

# It needs Java 17 or later.
test-petastorm: .venv-petastorm/ready
	.venv-petastorm/bin/pytest -q tests/petastorm

compare: .venv-peers/ready .venv-original/ready .venv-merlin/ready
	.venv-peers/bin/python -m benchmarks.peers

compare-petastorm: .venv-petastorm/ready .venv-original/ready
	.venv-petastorm/bin/python -m benchmarks.petastorm .venv-original/bin/python

compare-prepare: .venv-peers/ready
	.venv-peers/bin/python -m benchmarks --workloads clicks tokens \
		--suites prepare prepare-growth prepare-accuracy prepare-peers prepare-text

compare-examples: .venv-peers/ready
	.venv-peers/bin/python -m benchmarks --workloads tokens --suites examples-peers --repeats 3

bench: .venv/ready
	.venv/bin/python -m pip install -q -e ".[s3]" polars
	.venv/bin/python -m benchmarks

.venv/ready: INSTALL = -e . --group dev
.venv-cuda/ready: INSTALL = -e ".[cuda13,s3,gcs,azure,http,hf,delta,iceberg]" --group heavy
.venv-cuda/ready: ALONE = torchrec==1.8.0
# PyPI's build does not import beside a CPU build of torch, and would take transformers down with it.
.venv-cuda/ready: APART = torchvision==0.28.0
.venv-cudf/ready: INSTALL = -e ".[cuda13]" --group cudf
.venv-petastorm/ready: INSTALL = -e ".[petastorm]" --group spark-and-tensorflow
.venv-original/ready: INSTALL = --group petastorm-itself
.venv-original/ready: ALONE = petastorm==0.13.1
.venv-peers/ready: INSTALL = -e . --group peers
.venv-peers/ready: ALONE = litdata==0.2.76
.venv-merlin/ready: INSTALL = --group merlin
.venv-merlin/ready: ALONE = merlin-core==23.8.0 merlin-dataloader==23.8.0
# Later ones refuse Merlin's source archive, whose extras name URLs.
.venv-merlin/ready: PIP = pip==25.1.*
PIP = pip>=25.1
$(patsubst %,.venv%/ready,-cuda -cudf -petastorm -original -peers -merlin) .venv/ready: pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit("gpuload needs Python 3.11 or later: try make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q "$(PIP)"
	$(@D)/bin/python -m pip install -q $(INSTALL)
	$(if $(ALONE),$(@D)/bin/python -m pip install -q --no-deps $(ALONE))
	$(if $(APART),$(@D)/bin/python -m pip install -q --no-deps --upgrade --target $(@D)/apart $(APART))
	touch $@
