PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
SIDE_BY_SIDE := --numprocesses 2 --dist loadfile
PYTEST := $(BIN)/pytest $(SIDE_BY_SIDE)

.PHONY: demo test test-rest test-sim test-versions test-all test-gpu lint docs bench torture fuzz

demo: $(VENV)/.core
	$(BIN)/tensorkeep demo

test: $(VENV)/.test
	$(PYTEST) --suite core

test-rest: $(VENV)/.all
	$(PYTEST) --suite rest

test-sim: $(VENV)/.all
	$(BIN)/python -m tests.simgpu cuda -m pytest $(SIDE_BY_SIDE) tests/gpu
	$(BIN)/python -m tests.simgpu other -m pytest $(SIDE_BY_SIDE) tests/gpu

test-versions:
	.ci/test-versions oldest $(SIDE_BY_SIDE)
	.ci/test-versions newest $(SIDE_BY_SIDE)

test-all: test test-rest test-sim test-versions

test-gpu: $(VENV)/.all
	$(BIN)/pytest tests/gpu

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(INSTALL) mkdocs mkdocs-material mkdocstrings-python
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.all
	$(BIN)/python -m benchmarks $(ARGS)

torture: $(VENV)/.dev
	$(BIN)/python -m torture $(ARGS)

fuzz: $(VENV)/.dev
	$(INSTALL) atheris
	$(BIN)/python -m fuzz $(ARGS)

$(VENV)/.core: pyproject.toml constraints.txt src/tensorkeep/devices/_kernel.c
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.test: $(VENV)/.core
	$(INSTALL) --editable ".[test]"
	touch $@

$(VENV)/.dev: $(VENV)/.test
	$(INSTALL) --editable ".[dev]"
	touch $@

$(VENV)/.all: $(VENV)/.dev
	.ci/install-deepspeed $(VENV)
	.ci/install-libraries $(VENV)
	.ci/install-torchtitan $(VENV)
	touch $@
