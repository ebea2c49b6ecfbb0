PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo quick test lint docs

# Tunes a small network on scikit-learn's handwritten digits. Running it again starts afresh.
demo: .venv/demo-ready
	@rm -rf runs/demo
	$(BIN)/trialyard run examples/digits.py --dir runs/demo --storage sqlite:///runs/demo/studies.db \
		--direction maximize --trials 30 --workers 2 --pause
	@echo
	@$(BIN)/trialyard best --dir runs/demo --storage sqlite:///runs/demo/studies.db
	@echo
	@echo "Both dashboards:   $(BIN)/trialyard dashboard --dir runs/demo"
	@echo "optuna-dashboard:  $(BIN)/optuna-dashboard sqlite:///runs/demo/studies.db"
	@echo "TensorBoard:       $(BIN)/tensorboard --logdir runs/demo"

quick: .venv/dev-ready
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

# Many tests wait on timers and servers, so more processes than cores still help.
test: .venv/dev-ready
	$(BIN)/pytest -n 4 --dist worksteal $(ARGS)

lint: .venv/dev-ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=.links $(BIN)/lint-imports

# Builds the manual into site/. A broken link or a page outside the navigation fails it.
docs: .venv/dev-ready
	$(BIN)/mkdocs build --strict

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo-ready: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dashboard,examples]'
	@touch $@

.venv/dev-ready: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	@touch $@
