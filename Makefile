PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo example check test test-all lint bench soak

demo: $(VENV)/.product
	@$(BIN)/dapr-keepalive demo

# EXAMPLES names directories in examples/, as in: make example EXAMPLES=prices
EXAMPLES ?= tenants prices
example: $(VENV)/.product
	@for name in $(EXAMPLES); do $(BIN)/python -m examples.$$name.run || exit; done

check: lint
	$(BIN)/pytest -n auto --dist worksteal tests/unit

# One test runs for each core. With more, their hosts acknowledge messages later than Redis's processingTimeout.
JOBS ?= auto
test: lint
	$(BIN)/pytest -n $(JOBS) --dist worksteal -m "not wide" $(ARGS)

# The short soaks run alone, because their bound on recovery needs spare CPU.
SOAK_TESTS := tests/integration/test_soak.py
test-all: test
	$(BIN)/pytest -n 2 -m wide --ignore $(SOAK_TESTS) $(ARGS)
	$(BIN)/pytest $(SOAK_TESTS) $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# ONLY names some of the benchmarks, as in: make bench ONLY="touch memory"
bench: $(VENV)/.dev
	$(BIN)/python -m tests.benchmarks $(ONLY)

MINUTES ?= 30
SEED ?= 1
# The program that places actors: placement or scheduler.
AUTHORITY ?= placement
soak: $(VENV)/.dev
	$(BIN)/python -m tests.soak --minutes $(MINUTES) --seed $(SEED) --authority $(AUTHORITY)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.product: pyproject.toml service/dapr_keepalive/__init__.py | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.dev: pyproject.toml service/dapr_keepalive/__init__.py | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ $(VENV)/.product
