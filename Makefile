PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
PEERS := $(VENV)/.peers
JAX_VENV := .venv-jax
JAX_BACKEND := backends/abstract_jax
MLX_VENV := .venv-mlx
MLX_BACKEND := backends/abstract_mlx
DASK_VENV := .venv-dask
DASK_BACKEND := backends/abstract_dask
OLDEST_VENV ?= .venv-oldest
NEWEST_VENV ?= .venv-newest
TORCH_VENV ?= .venv-oldest-torch
OLDEST_PYTHON ?= python3.11
CONDA_PYTHON := $(NEWEST_VENV)-python
# Name an interpreter here to do without micromamba.
NEWEST_PYTHON ?= $(CONDA_PYTHON)/bin/python
# Every test, but for a sample of the conformance suite and none of the suite's own.
SHORT_RUN := -q --numprocesses 2 --conformance-sample 400 --ignore-glob "*/test_conformance_*"

# The tests start hundreds of Pythons, and each would compile the project again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-oldest test-newest test-jax test-network test-native lint format docs site bench
.PHONY: environments test-conformance test-interop test-sharded test-mlx test-dask backend-results gpu-check gpu-rehearsal gpu-rehearsal-oldest

.DEFAULT_GOAL := demo
environments: $(patsubst %,%/.installed,$(VENV) $(JAX_VENV) $(MLX_VENV) $(DASK_VENV) $(OLDEST_VENV) $(NEWEST_VENV) $(TORCH_VENV))

demo: $(INSTALLED)
	$(BIN)/python examples/digits.py

# Two workers with a thread each: more threads than cores make torch spin.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses 2 --strict-packages --conformance-sample 600

test-conformance: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses 2 --strict-packages \
		$(patsubst %,tests/suite/test_conformance.py::Test%,Numpy Torch)

# These two have no torch, so the tests that need it are skipped.
test-oldest: $(OLDEST_VENV)/.installed
	OMP_NUM_THREADS=1 $(OLDEST_VENV)/bin/python -m pytest $(SHORT_RUN)

test-newest: $(NEWEST_VENV)/.installed
	OMP_NUM_THREADS=1 $(NEWEST_VENV)/bin/python -m pytest $(SHORT_RUN)
	$(NEWEST_VENV)/bin/python -m pytest -q --numprocesses 2 $(JAX_BACKEND) --conformance-sample 60 --ignore-glob "*/test_jax_accuracy.py"

test-network: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses 2 --strict-packages -m "network or compiler"

test-interop: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses 2 --strict-packages -m interop

test-sharded: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --strict-packages -m sharded tests/distributed

# Every op as machine code, even where plain jit would leave it to Python; and more random programs.
test-native: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/abstract-api conformance numpy --executors --brief
	OMP_NUM_THREADS=1 $(BIN)/abstract-api conformance torch:cpu --executors --brief -k native --sample 300
	NATIVE_PROGRAMS=600 OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses 2 tests/native/test_native_programs.py

test-jax: $(JAX_VENV)/.installed
	$(JAX_VENV)/bin/python -m pytest -q --numprocesses 2 $(JAX_BACKEND)

test-mlx: $(MLX_VENV)/.installed
	OMP_NUM_THREADS=1 $(MLX_VENV)/bin/python -m pytest -q --numprocesses 2 $(MLX_BACKEND)

test-dask: $(DASK_VENV)/.installed
	OMP_NUM_THREADS=1 $(DASK_VENV)/bin/python -m pytest -q --numprocesses 2 $(DASK_BACKEND)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=$(JAX_BACKEND)/src:$(MLX_BACKEND)/src:$(DASK_BACKEND)/src $(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: $(INSTALLED)
	text=$$($(BIN)/python docs/generators/primitives.py) && printf '%s\n' "$$text" > docs/reference/primitives.md

# XLA compiles every sample, so all the checks would take JAX an hour.
backend-results: $(PEERS)
	for name in numpy torch:cpu graph mlx dask "jax:cpu --sample 600"; do \
		$(BIN)/abstract-api conformance $$name --brief --json "$(VENV)/$${name%%:*}.json" || exit; \
	done
	$(BIN)/python docs/generators/backend_results.py $(patsubst %,$(VENV)/%.json,numpy torch graph mlx dask jax) \
		> docs/reference/backends.md

site: $(INSTALLED)
	NO_MKDOCS_2_WARNING=1 $(BIN)/python -m mkdocs build

bench: $(PEERS)
	$(BIN)/python benchmarks/compare.py
	$(BIN)/python benchmarks/perplexity.py
	$(BIN)/python benchmarks/chain.py
	$(BIN)/python benchmarks/checkpoint_memory.py
	$(BIN)/python benchmarks/traffic.py

gpu-check: $(INSTALLED)
	$(BIN)/python gpu_check

gpu-rehearsal: $(INSTALLED)
	$(BIN)/python gpu_check --device cpu

# As on a borrowed machine: another torch, the project not installed, and optree only as a wheel.
gpu-rehearsal-oldest: $(TORCH_VENV)/.installed
	$(TORCH_VENV)/bin/python gpu_check --device cpu --wheels $(TORCH_VENV)/wheels

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

$(PEERS): $(INSTALLED) $(addsuffix /pyproject.toml,$(JAX_BACKEND) $(MLX_BACKEND) $(DASK_BACKEND))
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[bench]" \
		--editable $(JAX_BACKEND) --editable $(MLX_BACKEND) --editable $(DASK_BACKEND)
	touch $@

$(JAX_VENV)/.installed: pyproject.toml $(JAX_BACKEND)/pyproject.toml constraints.txt
	$(PYTHON) -m venv $(JAX_VENV)
	$(JAX_VENV)/bin/python -m pip install --quiet --constraint constraints.txt \
		--editable ".[conformance]" --editable "$(JAX_BACKEND)[test]"
	touch $@

$(MLX_VENV)/.installed: pyproject.toml $(MLX_BACKEND)/pyproject.toml constraints.txt
	$(PYTHON) -m venv $(MLX_VENV)
	$(MLX_VENV)/bin/python -m pip install --quiet --constraint constraints.txt \
		--editable ".[conformance]" --editable "$(MLX_BACKEND)[test]"
	touch $@

$(DASK_VENV)/.installed: pyproject.toml $(DASK_BACKEND)/pyproject.toml constraints.txt
	$(PYTHON) -m venv $(DASK_VENV)
	$(DASK_VENV)/bin/python -m pip install --quiet --constraint constraints.txt \
		--editable ".[conformance]" --editable "$(DASK_BACKEND)[test]"
	touch $@

$(OLDEST_VENV)/.installed: pyproject.toml .ci/oldest.py
	$(OLDEST_PYTHON) -m venv --clear $(OLDEST_VENV)
	$(OLDEST_VENV)/bin/python .ci/oldest.py > $(OLDEST_VENV)/floors.txt
	$(OLDEST_VENV)/bin/python -m pip install --quiet \
		--constraint $(OLDEST_VENV)/floors.txt --editable ".[test]"
	touch $@

# torch's own requirements would bring gigabytes of CUDA, so the second install names the others.
$(TORCH_VENV)/.installed: .ci/without_cuda.py
	$(PYTHON) -m venv --clear $(TORCH_VENV)
	$(TORCH_VENV)/bin/python -m pip install --quiet --no-deps torch==2.11.0
	$(TORCH_VENV)/bin/python -m pip install --quiet --no-warn-conflicts \
		filelock jinja2 networkx "setuptools<82" sympy typing_extensions \
		fsspec ml_dtypes mpmath numpy opt_einsum pluggy rich scipy threadpoolctl
	$(TORCH_VENV)/bin/python -m pip download --quiet --no-deps --dest $(TORCH_VENV)/wheels optree
	$(TORCH_VENV)/bin/python .ci/without_cuda.py
	touch $@

$(CONDA_PYTHON)/bin/python:
	micromamba create --quiet --yes --prefix $(abspath $(CONDA_PYTHON)) \
		--override-channels --channel conda-forge python=3.14

$(NEWEST_VENV)/.installed: pyproject.toml $(JAX_BACKEND)/pyproject.toml \
		| $(filter $(CONDA_PYTHON)/%,$(NEWEST_PYTHON))
	$(NEWEST_PYTHON) -m venv --clear $(NEWEST_VENV)
	$(NEWEST_VENV)/bin/python -m pip install --quiet \
		--editable ".[test]" --editable $(JAX_BACKEND)
	touch $@
