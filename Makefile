# Every target sets up what it needs in $(VENV). Pass options through ARGS: make train ARGS="--stage 2 --steps 100"

PYTHON ?= python3
VENV ?= .venv
# Installed before the rest, which would otherwise pull in the newest torch and gigabytes of CUDA libraries.
TORCH ?= torch==2.13.0
ARGS ?=

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check
INSTALLED := $(VENV)/.installed

.PHONY: train test lint bench gpu deepspeed

train: $(INSTALLED)-core
	$(BIN)/zeroshard demo $(ARGS)

test: $(INSTALLED)-dev
	$(BIN)/python -m compileall -q src  # the tests start many processes
	$(BIN)/python -m pytest $(ARGS)

lint: $(INSTALLED)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src

bench: $(INSTALLED)-bench
	$(BIN)/python -m benchmarks $(ARGS)

gpu: $(INSTALLED)-dev
	$(BIN)/python -m pytest tests/gpu
	$(BIN)/python -m benchmarks --device cuda $(ARGS)

# Adds DeepSpeed to the benchmark's peers. Its build imports torch, so it cannot be isolated.
deepspeed: $(INSTALLED)-core
	$(PIP) --upgrade setuptools wheel
	DS_BUILD_OPS=0 $(PIP) --no-build-isolation -e ".[deepspeed]"

$(INSTALLED)-torch:
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) "$(TORCH)"
	touch $@

$(INSTALLED)-core: pyproject.toml $(INSTALLED)-torch
	$(PIP) -e .
	touch $@

$(INSTALLED)-dev $(INSTALLED)-bench: $(INSTALLED)-%: pyproject.toml $(INSTALLED)-torch
	$(PIP) -e ".[$*]"
	touch $@ $(INSTALLED)-core
