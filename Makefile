PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
INSTALL := $(BIN)/python -m pip install --quiet -c constraints.txt
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal
ORACLES := $(patsubst tests/oracles/%.txt,$(VENV)/oracles/%/.installed,$(wildcard tests/oracles/*.txt))
SLOW_ORACLES := $(patsubst tests/oracles/%.txt,$(VENV)/oracles/%/.installed,$(wildcard tests/oracles/slow/*.txt))
CUDA_TESTS = $(shell grep -rl --include='test_*.py' 'mark\.cuda' tests | sort)
ARGS ?= bench lstm --device cuda

.PHONY: demo test test-all test-gpu simcuda lint benchmarks models-table oracles slow-oracles

demo: $(VENV)/.all
	$(BIN)/rlzoo list
	$(BIN)/rlzoo inspect vision --obs 84x84x4
	$(BIN)/rlzoo bench lstm --mode act --threads 1 --device cpu
	$(BIN)/rlzoo eval examples/cartpole.safetensors --env CartPole-v1 --perturb delay=0,1,2,4
	mkdir -p build/demo
	$(BIN)/rlzoo shrink examples/cartpole.safetensors --env CartPole-v1 --flash 1KB --rounds 3 \
		-o build/demo/policy.c --force
	@echo
	@echo 'Next: run `. $(BIN)/activate`, and follow docs/guides/train.md.'

# Many tests start rlzoo anew, and would each compile it where Python writes no bytecode.
test: $(VENV)/.dev oracles
	$(BIN)/python -m compileall -q rlzoo
	$(PYTEST)

# Also compiles every model, and compares with the slow libraries.
test-all: $(VENV)/.dev oracles slow-oracles
	$(BIN)/python -m compileall -q rlzoo
	$(PYTEST) --exhaustive

# With $(PYTHON) and the torch that it has: nothing is installed, and no network is needed.
# The sweep comes first: without a GPU it fails and says why, where the tests would only skip.
test-gpu:
	$(PYTHON) -m tests.requirements
	$(PYTHON) -m rlzoo bench mlp lstm vision --device cpu,cuda --mode act,train --batch 1,32,512 --threads 1
	$(PYTHON) -m pytest -m cuda -rfEs $(CUDA_TESTS)

# Any command on a simulated cuda:0, as in: make simcuda ARGS="forward lstm --device cuda"
simcuda: $(VENV)/.dev
	$(BIN)/python -m tests.simcuda -m rlzoo $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# OpenVINO's only other dependency is its telemetry.
benchmarks: $(VENV)/.dev
	$(INSTALL) --no-deps openvino
	$(BIN)/python benchmarks/versus.py
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/trust.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/evaluate.py

models-table: $(VENV)/.all
	$(BIN)/rlzoo list --markdown > docs/model-table.md

# Libraries that the tests compare with. Their pins clash with ours and with each other's.
oracles: $(ORACLES)

# Those that are slow to install or to import. Only tests marked `exhaustive` use them.
slow-oracles: $(SLOW_ORACLES)

$(VENV)/oracles/%/.installed: tests/oracles/%.txt | $(VENV)/pyvenv.cfg
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-deps --ignore-requires-python --no-compile --target $(@D) -r $<
	touch $@

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.all: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	$(INSTALL) -e ".[all]"
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	$(INSTALL) -e ".[all,box2d,mujoco,orbax,timm,sb3,torchrl,rllib,dev]"
	touch $@
