# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test lint bench static-check gpu-report sanitize dist-test version-test toolchain-test

demo: .venv/built
	$(BIN)/python examples/demo.py

test: .venv/built
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8

lint: .venv/built
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/built
	$(BIN)/pytest benchmarks -q --benchmark-quiet --benchmark-min-rounds 9

gpu-report: .venv/built
	$(BIN)/python -m benchmarks.gpu.report

sanitize: .venv/built
	$(BIN)/python -m tests.backends.sanitize

dist-test: .venv/built
	$(BIN)/pytest -m toolchain tests/install/test_distributions.py

version-test: .venv/built
	$(BIN)/pytest -m toolchain tests/install/test_versions.py

toolchain-test: .venv/built
	$(BIN)/pytest -m toolchain tests/install/test_toolchains.py

static-check: .venv/built
	$(BIN)/python -m tests.backends.static_check

.venv/built: Makefile pyproject.toml setup.py $(wildcard csrc/*.* csrc/cpu/* csrc/cuda/* csrc/math/*.h)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@# The oldest Triton that we support. It stays beside a CPU build of torch; a CUDA build brings its own.
	$(BIN)/python -c "import triton" 2>/dev/null || $(BIN)/python -m pip install -q "triton==3.6.0; platform_system == 'Linux'"
	$(BIN)/python -m pip install -q -e ".[dev]"
	@# Tests compare with it. It requires torchvision without using it, and PyPI's breaks beside a CPU torch.
	$(BIN)/python -m pip install -q --no-deps laplace-torch==0.5.1 curvlinops-for-pytorch==3.0.1
	touch $@
