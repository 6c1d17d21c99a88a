# Each target sets up what it needs in .venv. Only Python 3.11+ and make are assumed.
PYTHON ?= python3
# Set CUDA=cu12 or CUDA=cu13 to choose. A driver older than 580 needs cu12.
CUDA ?= $(shell nvidia-smi 2>/dev/null | grep -q 'CUDA Version: 12' && echo cu12 || echo cu13)
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

# Numba-CUDA has no build for macOS, where only the emulator runs.
EXTRAS := $(if $(filter Darwin,$(shell uname -s)),plot,$(CUDA))

.PHONY: run test test-slow lint

run: $(VENV)/installed-$(EXTRAS)
	$(BIN)/yali bench $(ARGS)

test: $(VENV)/dev-$(EXTRAS)
	$(BIN)/pytest -q -n 2 -m "not slow and not gpu"
	$(BIN)/pytest -q -m "gpu and not slow"

test-slow: $(VENV)/dev-$(EXTRAS)
	$(BIN)/pytest -q -n 2 -m "slow and not gpu"

lint: $(VENV)/dev-$(EXTRAS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-$(EXTRAS): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[$(EXTRAS)]"
	touch $@

$(VENV)/dev-$(EXTRAS): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[$(EXTRAS),dev]" "torch==2.13.0"
	touch $@
