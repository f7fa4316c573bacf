PYTHON ?= python3
BIN := .venv/bin
EXTRAS := .venv-extras

.PHONY: install demo test test-extras test-install test-gpu bench demo-weights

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
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

# The extras get an environment of their own on top of .venv, because PyPI's torchaudio does not load
# beside a CPU build of torch and then breaks transformers. Its Python half is all that they use.
$(EXTRAS)/installed: .venv/installed
	$(PYTHON) -m venv $(EXTRAS)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> $$(echo $(EXTRAS)/lib/python*/site-packages)/base.pth
	$(EXTRAS)/bin/pip install --no-compile $$(grep -E '^(torch|transformers)==' constraints.txt) -e ".[xtts,cosyvoice]"
	$(EXTRAS)/bin/python -c "import torchaudio" 2>/dev/null || rm -f $(EXTRAS)/lib/python*/site-packages/torchaudio/lib/*.so
	touch $@

test-extras: $(EXTRAS)/installed
	$(EXTRAS)/bin/python -m pytest tests/extras

test-install:
	PYTHON=$(PYTHON) tests/install.sh

# Downloads nothing: the models are random ones in the real shapes.
test-gpu: install
	HF_HUB_OFFLINE=1 $(BIN)/pytest -k cuda
	HF_HUB_OFFLINE=1 $(BIN)/python -m benchmarks gpu

# One benchmark alone: make bench ONLY=capture
bench: install
	$(BIN)/python -m benchmarks $(ONLY)

demo-weights: install
	$(BIN)/python -m mechinterp.demo_build mechinterp/backbones/demo/weights
	$(BIN)/python -m mechinterp.demo_build --letters mechinterp/backbones/demo/letters_weights
