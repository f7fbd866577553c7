PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-peers
CONFIG ?= cartpole_mcts
BIN := $(VENV)/bin

# Test files that start few processes and train few networks, from across the packages.
QUICK := agents batch_steppers/test_local.py cli/test_commands.py config test_testing.py \
	envs/test_compiled.py envs/test_games.py envs/test_sokoban.py models/test_matrix.py \
	planners/test_gumbel.py planners/test_known_answers.py planners/test_shooting.py \
	planners/swarm/test_swarm.py runner/test_bindings.py runner/test_wrapper_states.py \
	trainers/test_buffers.py viz/test_curves.py

.PHONY: train test test-quick lint docs bench bench-gpu

train: $(VENV)/.installed
	$(BIN)/ponder train $(CONFIG)

test: $(VENV)/.installed-dev
	$(BIN)/python -m compileall -q ponder
	$(BIN)/pytest -n 2 --dist worksteal

test-quick: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal $(addprefix tests/,$(QUICK))

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# mkdocstrings lays out signatures with the Ruff on the PATH.
docs: $(VENV)/.installed-dev
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/mkdocs build

bench: $(VENV)/.installed-dev $(PEERS)/.installed
	$(BIN)/python -m benchmarks.speed --peers $(PEERS)/bin/python

bench-gpu: $(VENV)/.installed-dev $(PEERS)/.installed-gpu
	$(BIN)/python -m benchmarks.speed --peers $(PEERS)/bin/python gpu

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e ".[dev]"
	touch $@

# Keras imports JAX wherever it finds it, so the peers get an environment apart.
$(PEERS)/.installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install -r $<
	touch $@

$(PEERS)/.installed-gpu: $(PEERS)/.installed
	$(PEERS)/bin/pip install -c benchmarks/peers/requirements.txt "jax[cuda12]"
	touch $@
