PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -q --numprocesses 2 --dist worksteal
HISTORIES ?= 100000
FUZZ_SECONDS ?= 600
FLOORS ?= build/floors
FLOORS_TESTS ?= --numprocesses 2 --dist worksteal
NATIVE := setup.py $(wildcard csrc/*.c csrc/*.h csrc/*.py csrc/*.cu csrc/cuda/*.*)
TOOLKIT := $(CUDA_HOME)$(shell command -v nvcc)$(wildcard /usr/local/cuda/bin/nvcc)
NVCC_WHEELS := cuda-toolkit[nvcc,crt,nvvm,cudart,cccl]==13.0.2

# Work on swarm needs the C codec, so a failure to build it must not pass as a warning.
export SWARM_NATIVE ?= require

.PHONY: install demo test test-long floors machines docs cuda test-gpu lint simulate fuzz arm windows installs benchmarks clean

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt $(NATIVE)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	rm -rf runs/demo
	$(BIN)/swarm train --run-dir runs/demo --workers 2 --layers 2 --width 96 --context 32 --steps 1000 --lr 4e-3
	$(BIN)/swarm sample runs/demo --prompt 'The class '

test: install
	$(PYTEST) -m 'not long'

test-long: install
	$(PYTEST) -m long

# All tests, in an environment of its own with the oldest versions that pyproject.toml accepts. The tests read only
# TRL's template files, so its requirements, which are above these floors, are left out.
floors:
	test -x $(FLOORS)/bin/python || $(PYTHON) -m venv $(FLOORS)
	$(FLOORS)/bin/python tests/install/floors.py > $(FLOORS)/floors.txt
	SWARM_CUDA=skip $(FLOORS)/bin/python -m pip install --quiet --requirement $(FLOORS)/floors.txt --editable .
	$(FLOORS)/bin/python -m pip install --quiet --constraint constraints.txt --no-deps trl
	$(FLOORS)/bin/python -m pytest -q $(FLOORS_TESTS)

machines: install
	$(BIN)/python -m tests.machines

docs: install
	$(BIN)/python -m tests.manual.options

# Fails unless the CUDA module compiles and loads. Where setup.py would find no nvcc, it fetches NVIDIA's wheels.
ifeq ($(TOOLKIT),)
cuda: export CUDA_HOME := $(CURDIR)/build/nvcc/nvidia/cu13
cuda: build/nvcc/installed
endif
cuda: install
	SWARM_CUDA=require $(BIN)/python setup.py --quiet build_ext --inplace
	$(BIN)/python -c 'import swarm.codec._cuda'

build/nvcc/installed: | install
	$(BIN)/python -m pip install --quiet --upgrade --target $(@D) '$(NVCC_WHEELS)'
	touch $@

test-gpu: cuda
	SWARM_TEST_GPU=1 $(BIN)/python -m pytest -q --exitfirst -m gpu tests
	$(BIN)/python -m benchmarks.cuda
	$(BIN)/python -m benchmarks.memory --device cuda

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/lint-imports --no-cache

simulate: install
	$(BIN)/python -m tests.simulation --histories $(HISTORIES)

fuzz:
	csrc/fuzz/run.sh $(FUZZ_SECONDS)

arm:
	csrc/cross/run.sh

windows:
	csrc/cross/windows.sh

installs:
	$(PYTHON) tests/install/check.py

# One at a time, on an idle machine. The last shapes links, which takes root. The plots replace those in the docs.
benchmarks: install
	@test -f "$(DATA)" || { echo "give the path of Tiny Shakespeare: make benchmarks DATA=tinyshakespeare.txt"; exit 2; }
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[benchmarks]'
	$(BIN)/python -m benchmarks.codec
	$(BIN)/python -m benchmarks.bus
	$(BIN)/python -m benchmarks.step
	$(BIN)/python -m benchmarks.optimizers
	$(BIN)/python -m benchmarks.fleets
	$(BIN)/python -m benchmarks.loader
	$(BIN)/python -m benchmarks.own_loop --data "$(DATA)"
	$(BIN)/python -m benchmarks.quality --data "$(DATA)" --plot docs/loss-against-bytes.svg
	$(BIN)/python -m benchmarks.speedup --data "$(DATA)"
	$(BIN)/python -m benchmarks.train --data "$(DATA)" --plot docs/time-to-loss.svg

clean:
	rm -rf .venv build *.egg-info swarm/codec/*.so
