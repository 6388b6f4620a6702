PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint gpu-check

demo: $(VENV)/.installed
	$(BIN)/mocofast demo --out runs/demo

test: $(VENV)/.installed
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs nothing, so that it runs with the machine's own torch.
gpu-check:
	$(PYTHON) -m mocofast.bench.gpu_check $(ARGS)

$(VENV)/.installed: setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet 'nvidia-dali-cuda130>=2.2' || echo "No DALI here: the cpu loader is used."
	touch $@
