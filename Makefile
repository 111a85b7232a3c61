# Each target creates .venv first if it is missing or out of date.

PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Explain in two sentences why the sky is blue.
export PROMPT

BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: run test lint install

run: install
	$(BIN)/hotloop chat $(MODEL) --quick "$$PROMPT"

test: install
	$(BIN)/python -m pytest --numprocesses 3 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[test,lint]'
	touch $@
