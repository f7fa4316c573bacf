PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test bench demo-weights

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e ".[dev]"
	touch $@

demo: install
	$(BIN)/mechinterp run

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest

# One benchmark alone: make bench ONLY=capture
bench: install
	$(BIN)/python -m benchmarks $(ONLY)

demo-weights: install
	$(BIN)/python -m mechinterp.demo_build mechinterp/backbones/demo/weights
