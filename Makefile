PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo quick test test-gpu test-servers lint docs reference

# Tunes a small network on scikit-learn's handwritten digits. Running it again starts afresh.
demo: .venv/demo-ready
	@rm -rf runs/demo
	$(BIN)/trialyard run examples/digits.py --dir runs/demo --storage sqlite:///runs/demo/studies.db \
		--direction maximize --trials 30 --workers 2
	@echo
	@$(BIN)/trialyard best --dir runs/demo --storage sqlite:///runs/demo/studies.db
	@echo
	@echo "Both dashboards:   $(BIN)/trialyard dashboard --dir runs/demo"
	@echo "optuna-dashboard:  $(BIN)/optuna-dashboard sqlite:///runs/demo/studies.db"
	@echo "TensorBoard:       $(BIN)/tensorboard --logdir runs/demo"
	@echo
	@$(BIN)/trialyard report --dir runs/demo -o runs/demo/report.html

quick: .venv/dev-ready
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

# Many tests wait on timers and servers, so more processes than cores still help.
test: .venv/dev-ready
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 4 --dist worksteal $(ARGS)

# It installs nothing, so PYTHON must have the dependencies and pytest. Without a GPU it fails.
test-gpu:
	REQUIRE_GPU=1 $(PYTHON) -m pytest tests/gpu -m gpu --durations 5 $(ARGS)

# The storage suite and the short chaos test, on MySQL 8 and through PgBouncer in transaction mode.
MYSQL_BIN ?= $(CURDIR)/.venv/mysql/bin
test-servers: .venv/dev-ready $(MYSQL_BIN)/mysqld
	TEST_DATABASES="mysql pgbouncer" MYSQL_BIN=$(MYSQL_BIN) $(BIN)/pytest -n 4 --dist worksteal \
		-k "mysql or pgbouncer" tests/storage tests/e2e tests/hpo/test_doctor.py $(ARGS)

$(MYSQL_BIN)/mysqld:
	micromamba create --quiet --yes --prefix $(MYSQL_BIN)/.. -c conda-forge mysql-server=8.4 mysql-client=8.4

lint: .venv/dev-ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=.links $(BIN)/lint-imports

# Builds the manual into site/. A broken link fails it, and so does a file loaded from the network.
docs: .venv/dev-ready
	$(BIN)/zensical build --clean --strict
	! grep -E '<(script|link|img)\b[^>]*\b(src|href)="(https?:)?//' site/*.html

# Writes docs/api.md and docs/cli.md from the docstrings and --help. A test fails while they are stale.
reference:
	PYTHONPATH=.links $(BIN)/python scripts/write-reference.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo-ready: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dashboard,examples,report]'
	@touch $@

.venv/dev-ready: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	@touch $@
