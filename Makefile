PYTHON ?= python3
BIN := .venv/bin
CPP := $(shell find localspec tests benchmarks -name '*.cpp' -o -name '*.h')

.PHONY: chat test test-rpc test-slow test-gpu test-vulkan test-windows gpu-bundle test-sanitized lint test-wheel setup emulators

chat: setup
	@$(BIN)/localspec chat $(MODEL)

# llama.cpp crawls on shared cores unless its threads sleep.
test: setup
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n auto --dist worksteal $(ARGS)

test-rpc: setup
	$(BIN)/pytest -m "rpc and not slow" $(ARGS)

test-slow: setup emulators
	$(BIN)/pytest -m slow $(ARGS)

test-gpu: setup
	$(BIN)/pytest -m gpu $(ARGS)

test-vulkan: setup
	$(BIN)/python -m scripts.lavapipe $(BIN)/pytest -m gpu $(ARGS)

test-windows: setup
	$(BIN)/python -m scripts.wine $(ARGS)

gpu-bundle: setup
	$(BIN)/python -m benchmarks.gpu.bundle $(ARGS)

# Python frees little at its exit, so leaks are not looked for.
test-sanitized: setup
	$(BIN)/python -m scripts.native --into build/sanitized --sanitize
	LOCALSPEC_KERNELS_FOLDER=$(CURDIR)/build/sanitized/kernels LOCALSPEC_TEST_SANITIZED=address \
	LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 $(BIN)/pytest -q -rN tests/runtime/backend/kernels \
	tests/runtime/backend/step tests/runtime/backend/test_hybrids.py \
	--ignore tests/runtime/backend/kernels/test_library.py --capture=sys $(ARGS)
	LOCALSPEC_TEST_SANITIZED=thread $(BIN)/pytest -q -rN --capture=sys $(ARGS) \
	tests/runtime/backend/kernels/test_products.py tests/runtime/backend/kernels/test_attention.py \
	tests/runtime/backend/kernels/test_delta_net.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin
	$(BIN)/lint-imports
	$(BIN)/python -m scripts.check_workflows
	@$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/python -m scripts.native --into build/strict

test-wheel: setup
	$(BIN)/python -m scripts.check_wheel --without-compiler

setup:
	@$(PYTHON) -m scripts.bootstrap $(if $(filter-out chat setup,$(MAKECMDGOALS)),--develop)

emulators:
	@scripts/emulators.sh
