# Each target sets up what it needs. VENV names another environment; UP, TESTS, BENCH and CHAOS pass on arguments:
#   make run UP="--port 8400"    make test TESTS="tests/e2e -x"    make bench BENCH="--kube path/to/kube.py"
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --constraint constraints.txt
# On every core, which pip does not do. Without it, each process that a test starts may compile all that it imports.
COMPILE := -$(BIN)/python -m compileall -qq -j 0 -x /tests/

.PHONY: run test test-deploy test-guest test-integration lint format docs bench chaos pins zookeeper postgresql

run: $(VENV)/.installed
	exec $(BIN)/ringyard up --demo $(UP)

test: zookeeper postgresql
	@$(COMPILE) ring scheduler coordinator ringyard chaos
	$(BIN)/python -m pytest $(or $(TESTS),--numprocesses 3 --dist loadfile)

test-deploy: zookeeper
	sh scripts/ensure-deploy-tools.sh $(BIN)/python
	$(BIN)/python -m pytest -m deploy tests/deploy

test-guest: $(VENV)/.installed-dev
	sh scripts/build-guest.sh $(BIN)/python
	$(BIN)/python -m pytest -m guest --timeout 3600 -vv tests/guest $(TESTS)

test-integration: zookeeper
	@$(COMPILE) ring scheduler coordinator ringyard chaos
	for script in scripts/integration/*.sh; do sh $$script $(BIN)/python || exit; done
	$(BIN)/python -m pytest -m integration $(TESTS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: $(VENV)/.installed
	$(BIN)/python scripts/write_reference.py

bench: zookeeper
	$(BIN)/python -m bench $(BENCH)

chaos: zookeeper
	$(BIN)/ringyard chaos $(CHAOS)

# Rewrites constraints.txt: adds and drops pins to match pyproject.toml. Delete a line first to upgrade it.
pins:
	sh scripts/update-pins.sh $(PYTHON)

zookeeper: $(VENV)/.installed-dev
	sh scripts/ensure-zookeeper.sh $(BIN)/python

# After ZooKeeper, since apt-get takes one caller at a time.
postgresql: zookeeper
	sh scripts/ensure-postgresql.sh

$(BIN)/pip:
	sh scripts/make-venv.sh $(PYTHON) $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	@$(COMPILE) $(VENV)/lib
	@touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	@$(COMPILE) $(VENV)/lib
	@touch $@ $(VENV)/.installed
