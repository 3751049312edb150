PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
NATIVE := $(shell find csrc -type f) CMakeLists.txt setup.py
FORMATTED = $(shell find csrc python_tests tools -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo venv test lint docs bench gpu-check clean

demo: $(VENV)/built
	$(BIN)/fastdet demo

venv: $(VENV)/built $(VENV)/extra-dev $(VENV)/oracles

test: venv
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: $(VENV)/extra-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(FORMATTED)

# From scratch, as Sphinx would not look again at a page whose link has lost its target. Any warning is an error.
docs: $(VENV)/built $(VENV)/extra-docs
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --conf-dir docs . build/site
	@echo "Open build/site/docs/index.html"

bench: venv $(VENV)/extra-bench
	$(BIN)/python -m benchmarks

# Offline, with the Python that is already installed. PARTS picks some; see tools/gpu_check.py --help.
gpu-check:
	$(PYTHON) tools/gpu_check.py $(PARTS)

clean:
	rm -rf $(VENV) build fastdet/*.so fastdet.egg-info

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q $$($(call requirements,["build-system"]["requires"] + project["dependency-groups"]["runtime"]))
	touch $@

$(VENV)/extra-%: $(VENV)/ready
	$(BIN)/pip install -q $$($(call requirements,["project"]["optional-dependencies"]["$*"]))
	touch $@

$(VENV)/oracles: $(VENV)/ready
	$(BIN)/pip install -q --no-deps $$($(call requirements,["dependency-groups"]["oracles"]))
	touch $@

# Built against the environment's own torch, which spares a second download of it.
$(VENV)/built: $(VENV)/ready $(NATIVE)
	PATH="$(abspath $(BIN)):$$PATH" pip install -q --no-build-isolation --no-deps -e .
	touch $@

requirements = $(BIN)/python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb")); print(*project$(1))'
