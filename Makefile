PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
KERNEL_SOURCES := $(shell find hwspec/workers/cpu/csrc -type f)

.PHONY: install demo test test-compilers lint format check-install check-drafters test-gpu tpu-compile clean

install: $(VENV)/.installed

demo: install
	$(BIN)/python examples/demo.py

# The tests start many processes, and without cached bytecode each would compile the package again.
test: $(VENV)/.tools
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadgroup $(ARGS)

# What compiles too much for `make test`.
test-compilers: $(VENV)/.tools
	PYTHONDONTWRITEBYTECODE= DRIVER_OPTIMIZATION=-O2 $(BIN)/pytest --numprocesses 2 --dist loadfile \
		tests/testing/every_fault_on_xla.py examples/onnx_backend \
		tests/workers/cpu/test_portability.py::test_neon_agrees_under_emulation \
		tests/workers/cpu/test_portability.py::test_clang_builds_the_best_form_and_it_agrees

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.tools
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# The last commit, installed from its git URL into an empty folder, must run on the compiled kernels.
check-install: install
	set -e; folder=$$(mktemp -d); trap 'rm -rf "$$folder"' EXIT; \
	$(PIP) --no-deps --no-cache-dir --target "$$folder" "git+file://$(CURDIR)"; \
	cd "$$folder"; ls hwspec/workers/cpu/_kernels*.so; \
	$(abspath $(BIN))/python -m hwspec generate HuggingFaceTB/SmolLM2-135M-Instruct Hello --device cpu --max-tokens 4 2>log; \
	grep "kernels, threads" log

# A misaligned drafter changes no output, so this trains toy ones and requires that their drafts are accepted.
check-drafters: install
	$(BIN)/python -m benchmarks.toy_drafters

# Uses the Python on the PATH as it is, since a GPU machine has its own torch and may have no network.
test-gpu:
	TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=0 $(PYTHON) -m pytest --noconftest tests/workers/cuda/test_gpu.py
	$(PYTHON) -m benchmarks.gpu

# libtpu stays out of the environment, since any JAX that finds it would start it, and it then contacts the network.
tpu-compile: $(VENV)/.tools
	test -d build/libtpu || $(PIP) --no-deps --target build/libtpu libtpu
	PYTHONPATH=build/libtpu $(BIN)/python -m benchmarks.tpu_compile $(ARGS)

clean:
	rm -rf $(VENV) build dist *.egg-info hwspec/workers/cpu/*.so

$(VENV)/.installed: pyproject.toml setup.py constraints.txt $(KERNEL_SOURCES)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	touch $@

# dflash is the tests' reference for block drafters. Its model needs none of the packages that its benchmark does.
$(VENV)/.tools: $(VENV)/.installed examples/custom_backend/pyproject.toml examples/onnx_backend/pyproject.toml
	$(PIP) --requirement requirements-dev.txt
	$(PIP) --no-deps dflash
	$(PIP) --no-deps --editable examples/custom_backend
	$(PIP) --no-deps --editable examples/onnx_backend
	touch $@
