# Every target sets up what it needs in .venv. The machine needs Python 3.11 or 3.12, make and g++.
PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
BIN := .venv/bin

.PHONY: demo test test-all lint bench build libraries release-check

demo: build
	$(BIN)/python examples/demo.py

# Idle OpenMP threads must sleep, or the test processes spin against each other.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n 2 --dist worksteal -q

test: build
	$(PYTEST) $(TEST_FLAGS)

test-all: build
	$(PYTEST) --all $(TEST_FLAGS)

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $$(find csrc -name '*.cpp' -o -name '*.h' -o -name '*.hpp')
	$(BIN)/python -m pypto_ops check kernels

bench: build
	$(BIN)/python -m benchmarks.cpu
	$(BIN)/python -m benchmarks.modelled

CHECKS := $(addprefix check-,installs torch transformers tools models preflight widths \
  differential arm sanitizers mutants)
.PHONY: $(CHECKS)
$(CHECKS): build

# Runs every check, even after one has failed.
release-check:
	$(MAKE) --keep-going lint test-all $(CHECKS)

check-installs check-tools check-arm check-sanitizers:
	scripts/$@

# The oldest and the newest supported release. requirements-dev.txt has the newest transformers.
check-torch:
	scripts/check-torch 2.10.0
	scripts/check-torch 2.16.0

check-transformers:
	scripts/check-transformers 5.6.0

check-models:
	$(BIN)/python scripts/sweep_models.py

check-preflight:
	$(BIN)/python -m scripts.preflight_models

check-widths:
	WIDTH_SEEDS=20 $(PYTEST) --all tests/npu/test_odd_widths.py

check-differential:
	DIFFERENTIAL_SEEDS=0:3000 $(PYTEST) tests/patching/test_differential.py

check-mutants:
	$(BIN)/python scripts/mutate_kernels.py

# ninja chooses its own number of jobs, and complains of make's jobserver.
unexport MAKEFLAGS

# The tests start many Python processes, which should not each compile the same modules.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/pip install -q $(INSTALL_FLAGS)

build: libraries .venv/installed

# Under `make -j`, the C++ is built while pip installs what the build does not need.
libraries: .venv/build-tools
	$(BIN)/python setup.py -q build_ext --inplace

.venv/build-tools: requirements-dev.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(INSTALL) -c requirements-dev.txt torch setuptools cmake ninja pybind11
	touch $@

.venv/requirements: .venv/build-tools
	$(INSTALL) -r requirements-dev.txt
	touch $@

.venv/installed: .venv/requirements pyproject.toml | libraries
	$(INSTALL) --no-build-isolation --no-deps -e .
	touch $@
