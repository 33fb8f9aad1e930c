# Needs only Python 3.11+ and make: each target builds the environment that it runs in.
PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-peers
PATHWAY ?= .venv-pathway
SPARK ?= .venv-spark
PG ?= 18
POSTGRES ?= .venv-postgres-$(PG)
SCALE ?= 1
RUNS ?= 3

BIN := $(VENV)/bin
INSTALL := -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
POSTGRES_TESTS = tests/postgres $(shell grep -lE 'tests\.postgres|postgres_server' tests/test_*.py)

.PHONY: help install spark demo demo-live test test-all test-postgres soak lint format man bench clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-14s %s\n", $$1, $$2 }' Makefile

install: $(VENV)/.installed ## Build .venv, with the commands in .venv/bin

spark: $(SPARK)/.installed ## Build .venv-spark, without which the Spark tests are skipped

demo: install ## Run a small shop through the toolkit, showing each command line
	@PATH="$(abspath $(BIN)):$$PATH" bash sample_data/demo.sh

demo-live: install ## Watch the shop take orders on the live screen, until Ctrl-C
	@PATH="$(abspath $(BIN)):$$PATH" bash sample_data/demo-live.sh

test: install ## Run the tests; ARGS='-k sweep' goes to pytest
	$(BIN)/python -m pytest -ra $(ARGS)

test-all: install ## Run the tests with their further seeds and variants
	RTDW_TEST_COLD=1 $(BIN)/python -m pytest -ra -m '' $(ARGS)

test-postgres: install $(POSTGRES)/bin/postgres ## Run the tests that use PostgreSQL on conda-forge's; PG=14
	RTDW_TEST_PG_BIN="$(abspath $(POSTGRES))/bin" $(BIN)/python -m pytest -ra $(POSTGRES_TESTS) $(ARGS)

soak: install ## Kill the whole chain 1,000 times, then trip every fault point; ARGS='--seed 7 --kills 200'
	$(BIN)/python -m tests.soak $(ARGS)
	RTDW_TEST_FAULTS=all $(BIN)/python -m pytest -ra --numprocesses auto --dist worksteal tests/fault_points

lint: install ## Check style, types, layers and that the man pages are fresh
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m tools.man_pages --check

format: install ## Format the code
	$(BIN)/ruff format

man: install ## Write man/ from the commands' help and docs/stream.md
	$(BIN)/python -m tools.man_pages

bench: install $(PEERS)/.installed $(PATHWAY)/.installed ## Time rtdw beside its peers; ONLY=warehouse SCALE=0.05 RUNS=1
	@RTDW_PEERS="$(abspath $(PEERS))" RTDW_PATHWAY="$(abspath $(PATHWAY))" $(BIN)/python -m benchmarks --only '$(ONLY)' --scale $(SCALE) --runs $(RUNS)

clean: ## Remove the environments, and what the demo and builds left
	rm -rf .venv .venv-postgres-* .venv-mysql .venv-peers .venv-pathway .venv-minio .venv-spark build dist

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("rtdw needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python $(INSTALL) --editable '.[dev]'
	$(BIN)/python -m compileall -q rtdw_cli # pip doesn't for an editable package, and Python may be set not to
	@touch $@

$(POSTGRES)/bin/postgres:
	micromamba create --quiet --yes --prefix "$(abspath $(POSTGRES))" --channel conda-forge postgresql=$(PG)

# Apart from .venv, because the peers bring pandas, which pyarrow would import at every start.
$(PEERS)/.installed: benchmarks/peers/requirements.txt constraints.txt
	test -x $(PEERS)/bin/pip || $(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python $(INSTALL) --requirement $<
	@touch $@

# Spark's client brings pandas too. pyspark is that client and a server.
$(SPARK)/.installed: pyproject.toml constraints.txt
	test -x $(SPARK)/bin/pip || $(PYTHON) -m venv $(SPARK)
	$(SPARK)/bin/python $(INSTALL) --editable '.[delta]' 'pyspark[connect]'
	@touch $@

# Pathway needs older versions of pyarrow and much else, so it has an environment to itself.
$(PATHWAY)/.installed: benchmarks/peers/pathway.txt
	test -x $(PATHWAY)/bin/pip || $(PYTHON) -m venv $(PATHWAY)
	$(PATHWAY)/bin/python -m pip install --quiet --disable-pip-version-check --requirement $<
	@touch $@
