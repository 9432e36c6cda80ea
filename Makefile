PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest --numprocesses 3 --dist loadfile

# `test` runs all but SLOW and `test-all` runs SLOW, so each test is in exactly one of them.
SLOW := tests/integrations tests/stress tests/packaging/test_project.py \
	tests/interop/test_megatron.py tests/interop/test_dcp.py \
	tests/interop/test_megatron_trainer.py tests/interop/test_megatron_releases.py \
	tests/faults/test_hosts.py tests/faults/test_s3_faults.py tests/ranks/test_differential.py
QUICK := tests/unit tests/packaging/test_surface.py tests/packaging/test_manual.py \
	tests/ranks/test_conformance.py
# Each gets a folder of its own, beside the release that constraints.txt names.
MEGATRONS := $(addprefix $(VENV)/megatron/,0.13.1 0.19.2 0.21.0)

.PHONY: demo quick test test-all lint bench gpu stress

demo: $(VENV)/.runtime
	$(BIN)/python examples/demo/run.py

quick: $(VENV)/.dev
	$(BIN)/python -m pytest $(QUICK)

test: $(VENV)/.dev
	$(PYTEST) tests $(addprefix --ignore=,$(SLOW))

test-all: $(VENV)/.dev $(VENV)/.torchtitan $(MEGATRONS)
	$(PYTEST) $(SLOW)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.dev
	$(INSTALL) --editable '.[bench]'
	$(BIN)/python benchmarks/run.py $(ARGS)

# With the machine's own torch, since the constraints name a build for the CPU: make gpu BIN=...
gpu:
	$(BIN)/python -m pytest -m gpu tests/gpu
	$(BIN)/python benchmarks/gpu.py $(ARGS)

stress: $(VENV)/.dev
	$(BIN)/python -m tests.stress $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The newer ones declare Python 3.12, but what the tests use of them runs on 3.11.
$(VENV)/megatron/%: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --ignore-requires-python --only-binary :all: \
		--target $@ megatron-core==$*

$(VENV)/.runtime: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch $@ $(VENV)/.runtime

# Only what its checkpoint manager, optimizers and loader import. It needs Python 3.11.
$(VENV)/.torchtitan: constraints.txt $(VENV)/.dev
	$(INSTALL) --no-deps 'torchtitan; python_version >= "3.11"' \
		docstring-parser spmd-types torchdata typeguard tyro
	touch $@
