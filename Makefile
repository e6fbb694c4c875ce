# Each target makes the environment that it needs, from any Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
# Extra requirements for the test environment, such as jax==0.10.2.
PIN ?=

.PHONY: example test lint validate benchmark

example: $(VENV)/core
	$(VENV)/bin/python examples/water_hexamer.py
	$(VENV)/bin/python examples/rigid_bodies.py

# With a worker on each core, more BLAS threads only get in each other's way.
test: $(VENV)/test
	OPENBLAS_NUM_THREADS=1 $(VENV)/bin/python -m pytest -q -n auto --dist worksteal $(ARGS)

lint: $(VENV)/test
	$(VENV)/bin/ruff check .
	$(VENV)/bin/mypy

validate: $(VENV)/test
	$(VENV)/bin/python -m validation

# asdex needs jax 0.10.2, so the benchmarks have an environment of their own.
benchmark: $(VENV)-benchmark/ready
	$(VENV)-benchmark/bin/python -m benchmarks $(ARGS)

%/pyvenv.cfg:
	$(PYTHON) -m venv $*

$(VENV)/core: setup.cfg | $(VENV)/pyvenv.cfg
	$(VENV)/bin/python -m pip install -q -e . $(PIN)
	touch $@

$(VENV)/test: setup.cfg | $(VENV)/pyvenv.cfg
	$(VENV)/bin/python -m pip install -q -e ".[test]" $(PIN)
	touch $@

$(VENV)-benchmark/ready: setup.cfg | $(VENV)-benchmark/pyvenv.cfg
	$(VENV)-benchmark/bin/python -m pip install -q -e ".[benchmark]"
	touch $@

.PRECIOUS: %/pyvenv.cfg
