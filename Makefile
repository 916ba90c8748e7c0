PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-gpu lint bench torture fuzz

demo: $(VENV)/.core
	$(BIN)/tensorkeep demo

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-gpu: $(VENV)/.dev
	$(BIN)/pytest tests/gpu

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

torture: $(VENV)/.dev
	$(BIN)/python -m torture $(ARGS)

fuzz: $(VENV)/.dev
	$(INSTALL) atheris
	$(BIN)/python -m fuzz $(ARGS)

$(VENV)/.core: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.core
	$(INSTALL) --editable ".[dev]"
	.ci/install-deepspeed $(VENV)
	touch $@
