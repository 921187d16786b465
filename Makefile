# Every target sets up what it needs in $(VENV). Pass options through ARGS: make train ARGS="--stage 2 --steps 100"

PYTHON ?= python3
VENV ?= .venv
# Installed before the rest, which would otherwise pull in the newest torch and gigabytes of CUDA libraries.
TORCH ?= torch==2.13.0
ARGS ?=

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check
INSTALLED := $(VENV)/.installed
# With this before a command, torch finds the simulated accelerator in every process that the command starts.
SIMULATED := PYTHONPATH="$(CURDIR)/tests:$(CURDIR)/tests/simdevice/autoload"
BUILD_SIMULATOR := PYTHONPATH=tests $(BIN)/python -m support.simulator
# The paths through the engine that `make test` does not take, and the tests that run on each. See docs/testing.md.
PATHS ?= sim cpu-hosts sim-hosts
TESTS_cpu-hosts := contract tensor optim memory checkpoint comm
TESTS_sim := $(TESTS_cpu-hosts) engine parallel simdevice device
TESTS_sim-hosts := tensor comm device

.PHONY: train train-sim test test-long test-paths test-libraries soak lint bench bench-sim gpu gpu-sim deepspeed

train: $(INSTALLED)-core
	$(BIN)/zeroshard demo $(ARGS)

train-sim: $(INSTALLED)-sim
	@$(BUILD_SIMULATOR)
	$(SIMULATED) $(BIN)/zeroshard demo --ranks 2 $(ARGS)

test: $(INSTALLED)-dev
	$(BIN)/python -m compileall -q src  # the tests start many processes
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m "not long" $(ARGS)

test-long: $(INSTALLED)-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m long $(ARGS)

# Ranks spend much of a test waiting for each other, so two paths at once take little longer than one.
test-paths: $(INSTALLED)-dev
	$(MAKE) --jobs 2 --output-sync $(addprefix test-path-,$(PATHS))

test-path-%: $(INSTALLED)-dev
	$(BIN)/python -m compileall -q src
	ZEROSHARD_TEST_PATH=$* $(BIN)/python -m pytest $(addprefix tests/,$(TESTS_$*)) $(ARGS)

test-libraries: $(INSTALLED)-dev $(INSTALLED)-libraries
	$(BIN)/python -m pytest tests/libraries $(ARGS)

soak: $(INSTALLED)-dev
	@$(BUILD_SIMULATOR)
	PYTHONPATH=tests $(BIN)/python -m soak $(ARGS)

lint: $(INSTALLED)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src

bench: $(INSTALLED)-bench
	$(BIN)/python -m benchmarks $(ARGS)

bench-sim: $(INSTALLED)-dev
	@$(BUILD_SIMULATOR)
	PYTHONPATH=tests $(BIN)/python -m benchmarks.simulated $(ARGS)

# Where $(PYTHON) has torch already, this uses it as it is, and installs nothing.
gpu:
	@if $(PYTHON) -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch'))"; then \
		$(PYTHON) -m benchmarks.gpu $(ARGS); \
	else \
		$(MAKE) $(INSTALLED)-dev && $(BIN)/python -m benchmarks.gpu $(ARGS); \
	fi

gpu-sim: $(INSTALLED)-dev
	@$(BUILD_SIMULATOR)
	$(SIMULATED) ZEROSHARD_TEST_PATH=sim $(BIN)/python -m benchmarks.gpu --tiny --gpus 1 --out build/gpu-sim $(ARGS)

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

$(INSTALLED)-dev $(INSTALLED)-bench $(INSTALLED)-sim $(INSTALLED)-libraries: $(INSTALLED)-%: pyproject.toml $(INSTALLED)-torch
	$(PIP) -e ".[$*]"
	touch $@ $(INSTALLED)-core
