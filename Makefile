PYTHON ?= python3
BIN := .venv/bin

.PHONY: chat test test-gpu lint test-wheel setup

chat: setup
	@$(BIN)/localspec chat $(MODEL)

test: setup
	$(BIN)/pytest $(ARGS)

test-gpu: setup
	$(BIN)/pytest -m gpu -s $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-wheel: setup
	$(BIN)/python -m scripts.check_wheel

setup:
	@$(PYTHON) -m scripts.bootstrap
