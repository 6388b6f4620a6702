PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal
SLOW := slow or compiles

.PHONY: demo test test-slow lint gpu-check bench-lightly

demo: $(VENV)/.installed
	$(BIN)/mocofast demo --out runs/demo

test: $(VENV)/.installed
	$(PYTEST) -m 'not ($(SLOW))'

test-slow: $(VENV)/.installed
	$(PYTEST) -m '$(SLOW)'

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# ARGS="--data.path PHOTOS" takes your own images.
bench-lightly: $(VENV)/.installed
	$(BIN)/pip install --quiet 'lightly>=1.6'
	$(BIN)/mocofast bench --select '(one_core or all_cores or job) and not dali' \
		--out runs/bench-lightly $(ARGS)

# Installs nothing, so that it runs with the machine's own torch.
gpu-check:
	$(PYTHON) -m mocofast.bench.gpu_check $(ARGS)

$(VENV)/.installed: setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet 'nvidia-dali-cuda130>=2.2' || echo "No DALI here: the cpu loader is used."
	touch $@
