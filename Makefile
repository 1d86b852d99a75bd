PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-slow lint

run: .venv/ready
	$(BIN)/curvgan hvp --backend autograd fast compiled --batch-size 16
	$(BIN)/python -m benchmarks.steps --families resnet --rounds 3

test: .venv/ready
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow"

test-slow: .venv/ready
	$(BIN)/pytest -n 2 --dist worksteal -m slow

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/ready: pyproject.toml setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $$(grep '^torch==' constraints.txt)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
