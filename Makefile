PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo test test-network lint format bench

demo: $(INSTALLED)
	$(BIN)/python examples/digits.py

# Two workers with a thread each: more threads than cores make torch spin.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses 2

test-network: $(INSTALLED)
	$(BIN)/python -m pytest -q -m network

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: $(INSTALLED)
	$(BIN)/python benchmarks/dispatch.py
	$(BIN)/python benchmarks/chain.py
	$(BIN)/python benchmarks/checkpoint_memory.py

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
