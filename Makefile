PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint bench stress

demo: $(VENV)/.runtime
	$(BIN)/python examples/demo/run.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses 3 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.dev
	$(INSTALL) --editable '.[bench]'
	$(BIN)/python benchmarks/run.py $(ARGS)

stress: $(VENV)/.dev
	$(BIN)/python -m tests.stress $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch $@ $(VENV)/.runtime
