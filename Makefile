PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Python compiles what it imports, which is a small part of these packages, and keeps that for the next start.
PIP := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
PYTEST := $(BIN)/pytest -n 3 --dist loadfile
# The longest first, so that no core idles at the end.
HEAVY := tests/benchmarks tests/frameworks tests/launch/remote tests/platforms

.PHONY: demo test test-heavy lint

demo: $(VENV)/for-demo
	$(BIN)/syncline demo $(ARGS)

test: $(VENV)/for-tests
	$(PYTEST) $(addprefix --ignore ,$(HEAVY)) $(ARGS)

test-heavy: $(VENV)/for-heavy-tests
	$(PYTEST) --no-loadscope-reorder $(HEAVY) $(ARGS)

lint: $(VENV)/for-tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/for-demo: pyproject.toml | $(BIN)/python
	$(PIP) --editable '.[fast]'
	touch $@

# The tests' PyTorch is pinned, so that a new release cannot break them overnight.
$(VENV)/for-tests: pyproject.toml | $(BIN)/python
	$(PIP) torch==2.13.0 --editable '.[dev]'
	touch $@

$(VENV)/for-heavy-tests: $(VENV)/for-tests
	$(PIP) torch==2.13.0 --editable '.[frameworks]'
	touch $@
