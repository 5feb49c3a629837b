# Every target sets up what it needs in a virtual environment, so a fresh clone needs only Python.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOWEST ?= build/lowest
# The tests that need none of the optional dependencies.
LOWEST_TESTS ?= $(addprefix tests/,fitting/calibration cli core measurements predicting)
# The tests start hundreds of processes, each of which would compile latpred again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-lowest lint wheel

demo: $(VENV)/.installed
	$(BIN)/latpred predict gemm M=1 N=28672 K=8192 --gpu A100

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# Each required dependency at its lower bound. Those have wheels for Python 3.11 and 3.12.
test-lowest:
	$(PYTHON) -m venv --clear $(LOWEST)
	sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\(.*\)",/\1==\2/p' pyproject.toml > $(LOWEST)/pins.txt
	$(LOWEST)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile \
		-r $(LOWEST)/pins.txt -e . hypothesis pytest
	$(LOWEST)/bin/pytest $(LOWEST_TESTS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: $(VENV)/.installed-dev
	rm -rf build dist
	$(BIN)/python -m build --wheel

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile -e '.[dev]'
	@# On every core, where pip uses one. As in pip, a file that does not compile is no error.
	$(BIN)/python -m compileall -qq -j 0 $(VENV)/lib || true
	touch $@ $(VENV)/.installed
