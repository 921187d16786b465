# Every target sets up what it needs in $(VENV). Pass options through ARGS: make train ARGS="--stage 2 --steps 100"

PYTHON ?= python3
VENV ?= .venv
# Installed before the rest, which would otherwise pull in the newest torch and gigabytes of CUDA libraries.
TORCH ?= torch==2.13.0
# Two more builds of torch, each in an environment of its own: one with CUDA's code, and the oldest that we accept.
CUDA_TORCH ?= torch==2.14.1
OLDEST_TORCH ?= torch==2.11.0
# The oldest libraries that we accept, which go with that torch. And the DeepSpeed that the drop-in is held to.
OLDEST_LIBRARIES ?= transformers==4.57.1 accelerate==1.6.0 peft==0.17.1 torchao==0.17.0
DEEPSPEED ?= deepspeed==0.20.4
ARGS ?=
# The shares of the tests that run, which a seed picks. See CONTRIBUTING.md.
CASES ?= 0.3
SAMPLE ?= 1
SAMPLE_ON_SIM ?= 0.08
SAMPLE_ON_OTHER_TORCH ?= 0.03

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check
INSTALLED := $(VENV)/.installed
IN_PAIRS := -m pytest --numprocesses 2 --dist loadfile
# With this before a command, torch finds the simulated accelerator in every process that the command starts.
SIMULATED := PYTHONPATH="$(CURDIR)/tests:$(CURDIR)/tests/simdevice/autoload"
BUILD_SIMULATOR := PYTHONPATH=tests $(BIN)/python -m support.simulator
# With this, a CUDA build of torch finds eight GPUs that compute nothing.
NULL_RUNTIME := build/nullcuda/libcuda.so.1
ON_NULL_GPUS := LD_PRELOAD="$(CURDIR)/$(NULL_RUNTIME)" $(VENV)-cuda/bin/python
NULL_TESTS ?= not long
# The paths through the engine besides the CPU's, and the tests that run on each. See docs/internals/testing.md.
PATHS ?= sim cpu-hosts sim-hosts
TESTS_cpu-hosts := contract tensor optim memory checkpoint comm combinations
TESTS_sim := $(TESTS_cpu-hosts) engine parallel simdevice device
TESTS_sim-hosts := tensor comm device
# Those that run again on another torch. The two that are left out need more libraries.
TESTS_AGAIN := $(addprefix tests/,$(TESTS_cpu-hosts) engine) -m "not long" \
	$(addprefix --ignore tests/,contract/test_transformers.py memory/test_quantised.py)
# The Triton kernels without a GPU: their values in Triton's interpreter, and their code. $(1) is a Python with Triton.
check_kernels = TRITON_INTERPRET=1 $(1) -m pytest tests/gpu/test_kernels.py tests/kernels/test_liger.py && \
	$(1) -m pytest tests/kernels/test_compiling.py --numprocesses 2

.PHONY: train train-sim simulator install-all test test-long test-paths test-cuda test-cuda-here test-oldest test-libraries \
	test-unchanged test-unchanged-oldest test-cluster \
	test-all soak short-soak combinations short-combinations lint bench bench-sim bench-cuda gpu gpu-sim deepspeed

train: $(INSTALLED)-core
	$(BIN)/zeroshard demo $(ARGS)

simulator: $(INSTALLED)-dev
	$(BUILD_SIMULATOR)

train-sim: $(INSTALLED)-sim
	@$(BUILD_SIMULATOR)
	$(SIMULATED) $(BIN)/zeroshard demo --ranks 2 $(ARGS)

install-all: $(INSTALLED)-libraries $(VENV)/deepspeed $(VENV)-oldest/.installed
	if $(PYTHON) tests/nullcuda/obstacle.py; then $(MAKE) $(NULL_RUNTIME); fi

test: $(INSTALLED)-dev
	$(BIN)/python $(IN_PAIRS) -m "not long" --cases $(CASES) $(ARGS)
	if [ -z "$(ARGS)" ] && $(BUILD_SIMULATOR); then \
		ZEROSHARD_TEST_PATH=sim $(BIN)/python $(IN_PAIRS) tests/device --cases $(CASES) --sample $(SAMPLE_ON_SIM); \
	fi

test-long: $(INSTALLED)-dev
	$(BIN)/python $(IN_PAIRS) -m long --sample $(SAMPLE) $(ARGS)

# Ranks spend much of a test waiting for each other, so two paths at once take little longer than one.
test-paths: $(INSTALLED)-dev
	$(MAKE) --jobs 2 --output-sync $(addprefix test-path-,$(PATHS))

test-path-%: $(INSTALLED)-dev
	ZEROSHARD_TEST_PATH=$* $(BIN)/python -m pytest $(addprefix tests/,$(TESTS_$*)) --sample $(SAMPLE) $(ARGS)

test-cuda:
	@if reason=$$($(PYTHON) tests/nullcuda/obstacle.py); then $(MAKE) test-cuda-here; else echo "skipped: $$reason"; fi

test-cuda-here: $(NULL_RUNTIME)
	$(ON_NULL_GPUS) -m pytest tests/nullcuda --numprocesses 2 -m "$(NULL_TESTS)" $(ARGS)
	$(call check_kernels,$(VENV)-cuda/bin/python)
	$(VENV)-cuda/bin/python $(IN_PAIRS) $(TESTS_AGAIN) --sample $(SAMPLE_ON_OTHER_TORCH)

test-oldest: $(VENV)-oldest/.installed
	$(VENV)-oldest/bin/python $(IN_PAIRS) $(TESTS_AGAIN) --sample $(SAMPLE_ON_OTHER_TORCH) $(ARGS)

test-libraries: $(INSTALLED)-libraries
	$(BIN)/python -m pytest tests/libraries $(ARGS)

test-unchanged: $(VENV)/deepspeed
	$(BIN)/python -m pytest tests/unchanged --sample $(SAMPLE) $(ARGS)

# The integrations with the oldest transformers and accelerate.
test-unchanged-oldest: $(VENV)-oldest/.installed
	$(VENV)-oldest/bin/python -m pytest --numprocesses 2 --dist loadfile tests/unchanged \
		$(addprefix tests/integrations/,test_accelerate.py test_transformers.py) --sample $(SAMPLE) $(ARGS)

# Under a real Slurm and a real Ray.
test-cluster: $(INSTALLED)-dev $(INSTALLED)-ray
	$(BIN)/python -m pytest tests/cluster $(ARGS)

# Every test, and none sampled but those that run again on another torch. It goes on past a failure.
test-all:
	$(MAKE) --keep-going test test-long test-paths test-cuda test-oldest test-libraries test-unchanged test-unchanged-oldest \
		test-cluster gpu-sim short-soak short-combinations \
		CASES=1 SAMPLE=1 SAMPLE_ON_SIM=0.01 SAMPLE_ON_OTHER_TORCH=0.2 NULL_TESTS=

short-soak:
	$(MAKE) soak ARGS="--healthy 18 --faulty 18"

soak: $(INSTALLED)-dev
	@$(BUILD_SIMULATOR)
	PYTHONPATH=tests $(BIN)/python -m soak $(ARGS)

# ARGS are the first seed, and one past the last. ZEROSHARD_TEST_PATH names the path.
combinations: $(INSTALLED)-dev
	PYTHONPATH=tests $(BIN)/python -m combinations $(ARGS)

short-combinations:
	$(MAKE) combinations ARGS="0 150"
	ZEROSHARD_TEST_PATH=cpu-hosts $(MAKE) combinations ARGS="150 200"
	ZEROSHARD_TEST_PATH=sim $(MAKE) combinations ARGS="200 250"

lint: $(INSTALLED)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src

bench: $(INSTALLED)-bench
	$(BIN)/python -m benchmarks $(ARGS)

bench-sim: $(INSTALLED)-dev
	@$(BUILD_SIMULATOR)
	PYTHONPATH=tests $(BIN)/python -m benchmarks.simulated $(ARGS)

bench-cuda:
	@$(PYTHON) tests/nullcuda/obstacle.py
	$(MAKE) $(NULL_RUNTIME)
	$(ON_NULL_GPUS) tests/nullcuda/compare.py build/traces $(ARGS)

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

$(INSTALLED)-dev $(INSTALLED)-bench $(INSTALLED)-sim $(INSTALLED)-libraries $(INSTALLED)-unchanged $(INSTALLED)-ray: \
		$(INSTALLED)-%: pyproject.toml $(INSTALLED)-torch
	$(PIP) -e ".[$*]"
	touch $@ $(INSTALLED)-core

$(INSTALLED)-libraries: $(INSTALLED)-dev
$(INSTALLED)-unchanged: $(INSTALLED)-libraries

$(VENV)/deepspeed: | $(INSTALLED)-unchanged
	DS_BUILD_OPS=0 $(PIP) --no-build-isolation --no-deps --target $@ "$(DEEPSPEED)"

# Without compiling every module ahead, which takes longer than the rest of these installs. Python then keeps the code of
# those that are imported, as it must: the tests start many processes.
unexport PYTHONDONTWRITEBYTECODE
$(VENV)-cuda/.installed: OTHER_TORCH = $(CUDA_TORCH) liger-kernel
$(VENV)-oldest/.installed: OTHER_TORCH = $(OLDEST_TORCH) $(OLDEST_LIBRARIES)
$(VENV)-cuda/.installed $(VENV)-oldest/.installed: pyproject.toml
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --disable-pip-version-check --no-compile $(OTHER_TORCH) -e ".[test,transformers]"
	touch $@

$(NULL_RUNTIME): $(VENV)-cuda/.installed tests/nullcuda/build.sh $(wildcard tests/nullcuda/native/*)
	COSTS=1 sh tests/nullcuda/build.sh $(VENV)-cuda/bin/python $(@D)
