PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo setup test lint test-quick test-slow test-torch test-webgpu test-gpu test-oldest web c docs benchmark

demo: $(VENV)/.runtime
	$(BIN)/onnxgrad demo

# A client's tests are skipped where the tool that installs its dependencies is missing.
CLIENTS := $(if $(shell command -v npm),web) $(if $(shell command -v micromamba),c)
setup: $(VENV)/.dev $(CLIENTS)

test: lint test-quick

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-quick: setup
	$(BIN)/pytest -q -n 2 -m "not gpu and not slow and not torch"

test-slow: setup
	$(BIN)/pytest -q -n 2 -m "slow and not gpu and not torch"

# `to_torch`, and the tests with PyTorch as their oracle, which include its real exports.
test-torch: $(VENV)/.torch
	$(BIN)/python -c "import onnxscript, torch"
	$(BIN)/pytest -q -n 2 -m "torch and not gpu"

$(VENV)/.torch: | $(VENV)/.dev
	$(BIN)/pip install -q torch==2.13.0 onnxscript
	touch $@

# The device path on a software adapter, so no GPU is needed. `PICK=webgpu` adds every operator case.
PICK ?= webgpu and not test_on_a_gpu
test-webgpu: $(VENV)/.dev $(VENV)/.webgpu
	REQUIRED_PROVIDERS=webgpu tests/with_software_gpu.sh $(VENV)/mesa \
		$(BIN)/pytest -q -n 2 -m gpu -k "$(PICK)"

# The tests on the lowest versions of these that pyproject.toml allows.
OLDEST := onnxruntime==1.22.0 onnx==1.19.0 numpy==2.0.0 protobuf==4.25.1
test-oldest:
	$(MAKE) VENV=.venv-oldest .venv-oldest/.dev
	.venv-oldest/bin/pip install -q $(OLDEST)
	.venv-oldest/bin/pytest -q -n 2 -m "not gpu"

web: clients/js/dist/index.js
c: $(VENV)/c

clients/js/dist/index.js: clients/js/node_modules/.package-lock.json $(wildcard clients/js/src/*)
	cd clients/js && npm run build

clients/js/node_modules/.package-lock.json: clients/js/package-lock.json
	cd clients/js && npm ci --ignore-scripts --no-audit --no-fund

$(VENV)/c: | $(BIN)/pip
	micromamba create --quiet --yes --prefix $@ --channel conda-forge \
		"onnxruntime-cpp=*=*cpu" jansson zlib

docs: $(VENV)/.runtime
	$(BIN)/python docs/build_operators.py
	$(BIN)/python docs/build_api.py

benchmark: $(VENV)/.benchmark
	$(BIN)/python benchmarks/jobs.py
	$(BIN)/python benchmarks/step_time.py
	$(BIN)/python benchmarks/per_sample.py

# The two onnxruntime wheels share one module, so the CPU one has to go first.
test-gpu:
	$(MAKE) VENV=.venv-gpu .venv-gpu/.dev .venv-gpu/.benchmark
	.venv-gpu/bin/pip uninstall -q -y onnxruntime onnxruntime-gpu
	.venv-gpu/bin/pip install -q "onnxruntime-gpu[cuda,cudnn]"
	.venv-gpu/bin/onnxgrad check models/digits.onnx --provider cuda
	REQUIRED_PROVIDERS=cuda .venv-gpu/bin/pytest -q -m gpu
	.venv-gpu/bin/python benchmarks/step_time.py --provider cuda

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

PACKAGE := pyproject.toml setup.py $(wildcard onnxgrad/compile/cpu/library/c/*)
$(VENV)/.runtime: $(PACKAGE) | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

# Each install compiles the operator library, so an extra does not wait for a plain one.
$(VENV)/.dev $(VENV)/.benchmark $(VENV)/.webgpu: $(VENV)/.%: $(PACKAGE) | $(BIN)/pip
	$(BIN)/pip install -q -e ".[$*]"
	touch $@ $(VENV)/.runtime
