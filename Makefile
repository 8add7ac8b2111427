PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/for-demo
	$(BIN)/syncline demo $(ARGS)

test: $(VENV)/for-tests
	$(BIN)/pytest -n 3 --dist loadfile $(ARGS)

lint: $(VENV)/for-tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/for-demo: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[fast]'
	touch $@

# The tests' PyTorch is pinned, so that a new release cannot break them overnight.
$(VENV)/for-tests: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet torch==2.13.0 --editable '.[dev]'
	touch $@
