PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
# Idle OpenMP threads spin by default, which starves the other test workers.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 --dist worksteal

.PHONY: demo test test-slow lint bench

demo: $(READY)
	$(BIN)/dither demo

test: $(READY)
	$(PYTEST) -m "not slow"

test-slow: $(READY)
	$(PYTEST) -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m benchmarks.step_cost

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@
