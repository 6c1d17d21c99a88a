# Each target sets up what it needs in .venv. Only Python 3.11+ and make are assumed.
# Set these on the command line, as in `make test PYTHON=python3.12 CUDA=cu12`.
PYTHON := python3
VENV := .venv
# A driver older than 580 needs cu12.
CUDA := $(shell nvidia-smi 2>/dev/null | grep -q 'CUDA Version: 12' && echo cu12 || echo cu13)
# PyPI's torch is built for CUDA 13, and cannot be installed beside the cu12 extra.
TORCH_cu12 := torch==2.13.0+cu126 --extra-index-url https://download.pytorch.org/whl/cu126
TORCH_cu13 := torch==2.13.0
TORCH := $(TORCH_$(CUDA))
VLLM := 0.36.0
SGLANG := 1.0.1
# Which of the servers' tests run. One small model for each has no mark.
MODELS := not models
ARCHS := 80,86,89,90,100,120

BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)
# The tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

# Numba-CUDA has no build for macOS, where only the emulator runs.
EXTRAS := $(if $(filter Darwin,$(shell uname -s)),plot,$(CUDA))
# Only tests that need a GPU use these.
GPU_PACKAGES := $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),nccl4py $(CUDA:cu%=cupy-cuda%x))

.PHONY: run dist test test-slow test-torch install-servers test-servers test-vllm test-sglang test-models lint

run: $(VENV)/installed-$(EXTRAS)
	$(BIN)/yali bench $(ARGS)

# The kernels go into an unpacked sdist, so that they match the wheel's source and stay out of ours.
dist: $(VENV)/dist-$(EXTRAS)
	rm -rf build/dist
	$(BIN)/python -m build --sdist --outdir build/dist
	tar -xzf build/dist/*.tar.gz -C build/dist --strip-components 1
	PYTHONPATH=build/dist/src $(BIN)/python scripts/ship_kernels.py --arch "$(ARCHS)" $(ARGS)
	$(BIN)/python -m build --wheel --outdir dist build/dist
	mv build/dist/*.tar.gz dist

test: $(VENV)/dev-$(EXTRAS)
	$(BIN)/pytest -q -n 2 -m "not slow and not gpu"
	$(BIN)/pytest -q -m "gpu and not slow"

test-slow: $(VENV)/dev-$(EXTRAS)
	$(BIN)/pytest -q -n 2 --dist worksteal -m "slow and not gpu"

install-servers: $(VENV)/vllm-$(VLLM) $(VENV)/sglang-$(SGLANG)

test-servers: test-vllm test-sglang

test-vllm: $(VENV)/vllm-$(VLLM)
	PYTHONPATH=$< $(BIN)/pytest -q -m "$(MODELS)" tests/integrations/test_vllm*.py

test-sglang: $(VENV)/sglang-$(SGLANG)
	PYTHONPATH=$< $(BIN)/pytest -q -m "$(MODELS)" tests/integrations/test_sglang.py

test-models:
	$(MAKE) test-servers MODELS=models

# `make test-torch TORCH=2.11.0` runs the tests of torch on that release, in a venv of its own.
test-torch: WANTED = $(if $(filter torch%,$(TORCH)),,torch==)$(TORCH)
test-torch: OWN = $(VENV)/$(shell echo '$(firstword $(WANTED))' | tr -cs 'a-z0-9.\n' -)
test-torch:
	$(MAKE) VENV=$(OWN) TORCH='$(WANTED)' $(OWN)/dev-$(EXTRAS)
	$(OWN)/bin/pytest -q tests/integrations/test_torch_*.py tests/norm/test_torch_op.py \
	  tests/integrations/test_autograd.py tests/integrations/test_mem_pool.py \
	  tests/test_arguments.py tests/test_lifetime.py \
	  tests/processes/test_on_the_cpu.py::test_torch_groups_are_left_and_made_again

lint: $(VENV)/dev-$(EXTRAS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The target is pip, because a venv that fails half way leaves a python behind.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
	  echo "$(PYTHON) is not Python 3.11 or later; name one that is: make PYTHON=python3.12" >&2; \
	  exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-$(EXTRAS): pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet -e ".[$(EXTRAS)]"
	touch $@

$(VENV)/dist-$(EXTRAS): $(VENV)/installed-$(EXTRAS)
	$(BIN)/python -m pip install --quiet build
	touch $@

$(VENV)/dev-$(EXTRAS): pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet -e ".[$(EXTRAS),dev]" $(TORCH) $(GPU_PACKAGES)
	touch $@

$(VENV)/servers: tests/support/servers/requirements.txt | $(VENV)/dev-$(EXTRAS)
	$(BIN)/python -m pip install --quiet --no-compile -r $<
	touch $@

# A server would bring its own torch and Numba, so each comes bare, into a folder of its own.
BARE = $(BIN)/python -m pip install --quiet --no-deps --no-compile --upgrade --target $@

$(VENV)/vllm-$(VLLM): $(VENV)/servers
	$(BARE) vllm==$(VLLM) compressed-tensors==0.20.1 xgrammar==0.2.9
	touch $@

# SGLang imports Triton even with no GPU. A build of torch for CUDA has brought its own.
$(VENV)/sglang-$(SGLANG): $(VENV)/servers
	$(BARE) sglang==$(SGLANG) compressed-tensors==0.18.0 xgrammar==0.2.9 \
	  $$($(BIN)/python -c 'import triton' 2>/dev/null || echo triton==3.8.0)
	touch $@
