# Each target sets up what it needs in .venv.
PYTHON ?= python3
SHELL := bash
.SHELLFLAGS := -o pipefail -c
WHEELS ?= dist
BIN := .venv/bin
# The demo needs far less than the tests, so it has an environment of its own unless theirs is ready.
DEMO := $(if $(wildcard .venv/built),.venv,.venv-demo)
SOURCES := Makefile pyproject.toml setup.py $(wildcard csrc/*.* csrc/cpu/*.* csrc/cpu/*/* csrc/cuda/* csrc/math/*.h)
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal
RARE := release or matrix or toolchain or huge
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test lint docs bench static-check static-check-whole race-check wheel gpu-report sanitize portable-test
.PHONY: integration-test release-check slow-test serving-test dist-test version-test toolchain-test

demo: $(DEMO)/built
	$(DEMO)/bin/python examples/demo.py

test: .venv/built
	$(PYTEST) -m "not ($(RARE) or integration)"

integration-test: .venv/built
	$(PYTEST) -m "integration and not ($(RARE))"

lint: .venv/built
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/built
	$(BIN)/mkdocs build --strict

bench: .venv/built
	@# The faster backends of laplace-torch.
	$(BIN)/python -m pip install -q --no-deps backpack-for-pytorch unfoldNd asdfghjkl
	$(BIN)/pytest benchmarks -q --benchmark-quiet --benchmark-max-time 0.5 --benchmark-min-rounds 3

# It sets up nothing, so that it also runs on a machine without a network.
gpu-report:
	$(PYTHON) -m benchmarks.gpu.report $(PARTS)

portable-test: .venv/built
	$(BIN)/python -m tests.backends.portable

release-check: docs slow-test sanitize portable-test static-check-whole race-check dist-test

slow-test: .venv/built
	$(PYTEST) -m release
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -m release tests/devices/on_a_mock_device.py

serving-test: .venv/built
	$(PYTEST) -m "" tests/serving/test_runtimes.py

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

static-check-whole: .venv/built
	$(BIN)/python -m tests.backends.static_check --whole
	$(BIN)/python -m pip install -q --upgrade --no-deps --target build/newest-triton triton
	PYTHONPATH=build/newest-triton $(BIN)/python -m tests.backends.static_check --whole

race-check: .venv/built
	@# ttsem is made for this Triton. It asks for Python 3.12, and also runs on 3.11.
	$(BIN)/python -m pip install -q --upgrade --no-deps --ignore-requires-python --target build/ttsem ttsem==0.1.0 triton==3.8.0
	PYTHONPATH=build/ttsem $(BIN)/python -m tests.backends.races

# It needs no torch, and so has an environment of its own.
wheel:
	test -x build/wheel/bin/python || $(PYTHON) -m venv build/wheel
	build/wheel/bin/python -m pip install -q build auditwheel patchelf
	rm -rf build/wheel/dist
	build/wheel/bin/python -m build --outdir build/wheel/dist
	PATH=$(CURDIR)/build/wheel/bin:$$PATH auditwheel repair --strip --wheel-dir $(WHEELS) build/wheel/dist/*.whl
	cp build/wheel/dist/*.tar.gz $(WHEELS)

.venv-demo/built: $(SOURCES)
	test -x .venv-demo/bin/python || $(PYTHON) -m venv .venv-demo
	@echo "[1/3] Looking for torch 2.11 or later. One that you have already suits your GPU's driver."
	@own=$$($(PYTHON) -c "import torch; assert torch.__version__ >= '2.11'; print(torch.__path__[0] + '/..')" 2>/dev/null) \
	  && echo "$$own" > $$(.venv-demo/bin/python -c "import site; print(site.getsitepackages()[0])")/own_torch.pth \
	  || .venv-demo/bin/python -m pip install "torch==2.13.0" 2>&1 | grep --line-buffered -E "^(Collecting|Success|ERROR)"
	@echo "[2/3] Installing the rest, and compiling the kernels. That takes a few minutes."
	$(if $(shell command -v nvidia-smi),,NVCC=) .venv-demo/bin/python -m pip install -v -e ".[demo]" 2>&1 \
	  | grep --line-buffered -E "^(Collecting|Success|ERROR)|] (compiled|linked)|error"
	@echo "[3/3] Running the demo. It downloads a model of 90 MB once."
	touch $@

.venv/built: $(SOURCES)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@# The oldest Triton that we support. It stays beside a CPU build of torch; a CUDA build brings its own.
	$(BIN)/python -c "import triton" 2>/dev/null || $(BIN)/python -m pip install -q "triton==3.6.0; platform_system == 'Linux'"
	$(BIN)/python -m pip install -q -e ".[dev]"
	@# Tests compare with it. It requires torchvision without using it, and PyPI's breaks beside a CPU torch.
	$(BIN)/python -m pip install -q --no-deps laplace-torch==0.5.1 curvlinops-for-pytorch==3.0.1
	touch $@
