# Every target sets up what it needs in .venv. The machine needs Python 3.11 or 3.12, make and g++.
PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
BIN := .venv/bin

.PHONY: demo test test-all lint bench build

demo: build
	$(BIN)/python examples/demo.py

# Idle OpenMP threads must sleep, or the test processes spin against each other.
test: build
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n 2 --dist worksteal -q $(TEST_FLAGS)

test-all: TEST_FLAGS = --all
test-all: test

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $$(find csrc -name '*.cpp' -o -name '*.h' -o -name '*.hpp')
	$(BIN)/python -m pypto_ops check kernels/*.py

bench: build
	$(BIN)/python -m benchmarks.cpu
	$(BIN)/python -m benchmarks.modelled

# ninja chooses its own number of jobs, and complains of make's jobserver.
unexport MAKEFLAGS

build: .venv/installed
	$(BIN)/python setup.py -q build_ext --inplace

.venv/installed: requirements-dev.txt pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements-dev.txt
	$(BIN)/pip install -q --no-build-isolation --no-deps -e .
	touch $@
