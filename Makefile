PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -q --numprocesses 2 --dist worksteal
HISTORIES ?= 100000
FUZZ_SECONDS ?= 600
FLOORS ?= build/floors
FLOORS_TESTS ?= --numprocesses 2 --dist worksteal
NATIVE := setup.py $(wildcard csrc/*.c csrc/*.h csrc/*.py csrc/*.cu csrc/cuda/*.*)
TOOLS := build/tools
GPUS := 61 70 75 80 86 89 90 100 120

# Work on swarm needs both codecs, so a failure to build one must not pass as a warning.
export SWARM_NATIVE ?= require
export SWARM_CUDA ?= require

.PHONY: install demo test test-long test-fake-gpu floors machines docs cuda test-gpu lint simulate fuzz arm wheels platforms installs benchmarks clean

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
	$(PYTEST) -m 'not long and not fake_gpu'

test-long: install
	$(PYTEST) -m long

test-fake-gpu: install
	$(PYTEST) -rs tests/fake_gpu

# All tests, in an environment of its own with the oldest versions that pyproject.toml accepts. The tests read only
# TRL's template files, so its requirements, which are above these floors, are left out.
floors:
	test -x $(FLOORS)/bin/python || $(PYTHON) -m venv $(FLOORS)
	$(FLOORS)/bin/python tests/install/floors.py > $(FLOORS)/floors.txt
	$(FLOORS)/bin/python -m pip install --quiet --requirement $(FLOORS)/floors.txt --editable .
	$(FLOORS)/bin/python -m pip install --quiet --constraint constraints.txt --no-deps trl
	$(FLOORS)/bin/python -m pytest -q $(FLOORS_TESTS)

machines: install
	$(BIN)/python -m tests.machines

docs: install
	$(BIN)/python -m tests.manual.options

# Assembles the PTX for each generation of GPU, as its driver would. A register that spills is an error.
cuda: install $(TOOLS)/installed
	for gpu in $(GPUS); do \
		$(TOOLS)/lib/*/site-packages/nvidia/cuda_nvcc/bin/ptxas --gpu-name sm_$$gpu --warn-on-spills --warning-as-error \
			--output-file $(TOOLS)/topk.cubin swarm/codec/topk.ptx && echo "assembled for sm_$$gpu" || exit; \
	done

test-gpu: install
	SWARM_TEST_GPU=1 $(BIN)/python -m pytest -q --exitfirst -m gpu tests
	$(BIN)/python -m benchmarks.cuda
	$(BIN)/python -m benchmarks.memory --device cuda

# The compilers have an environment of their own, since a CUDA build of torch wants another NVRTC.
$(TOOLS)/installed: constraints.txt csrc/toolchain.py
	$(PYTHON) -m venv $(TOOLS)
	$(TOOLS)/bin/python -m pip install --quiet --constraint constraints.txt build cffi setuptools nvidia-cuda-nvcc-cu12
	$(TOOLS)/bin/python -m pip install --quiet $$($(TOOLS)/bin/python -c 'from csrc.toolchain import *; print(ZIG, NVRTC)')
	touch $@

# Each wheel is built from the sdist, so that nothing of the checkout's own build gets into it.
wheels: $(TOOLS)/installed
	rm -f dist/swarm_train-*
	$(TOOLS)/bin/python -m build --quiet --sdist --no-isolation --skip-dependency-check
	for platform in $$($(TOOLS)/bin/python -c 'from csrc.toolchain import *; print(*ZIG_TARGETS)'); do \
		SWARM_PLATFORM=$$platform $(TOOLS)/bin/python -m pip wheel --quiet --no-deps --no-build-isolation \
			--no-cache-dir --wheel-dir dist dist/swarm_train-*.tar.gz || exit; \
	done
	ls dist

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
	csrc/fuzz/arm.sh

platforms: install wheels
	$(BIN)/python -m pytest -q tests/install/platforms.py

installs: install
	$(BIN)/python -m tests.install.check

# One at a time, on an idle machine. The last shapes links, which takes root. The plots replace those in the docs.
benchmarks: install
	@test -f "$(DATA)" || { echo "give the path of Tiny Shakespeare: make benchmarks DATA=tinyshakespeare.txt"; exit 2; }
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[benchmarks]'
	$(BIN)/python -m benchmarks.codec
	$(BIN)/python -m benchmarks.compilers
	$(BIN)/python -m benchmarks.bus
	$(BIN)/python -m benchmarks.step
	$(BIN)/python -m benchmarks.optimizers
	$(BIN)/python -m benchmarks.fleets
	$(BIN)/python -m benchmarks.loader
	$(BIN)/python -m benchmarks.own_loop --data "$(DATA)"
	$(BIN)/python -m benchmarks.adapters --data "$(DATA)" --jobs memory dry-run
	$(BIN)/python -m benchmarks.quality --data "$(DATA)" --plot docs/loss-against-bytes.svg
	$(BIN)/python -m benchmarks.speedup --data "$(DATA)"
	$(BIN)/python -m benchmarks.train --data "$(DATA)" --plot docs/time-to-loss.svg

clean:
	rm -rf .venv build dist *.egg-info swarm/codec/libswarm.* swarm/codec/topk.ptx swarm/codec/_declarations.py
