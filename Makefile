# Each target makes the environment that it needs, from any Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
# Extra requirements for the test environment, such as jax==0.10.2.
PIN ?=
# The extra of JAX that `make gpu` installs.
CUDA ?= cuda12

.PHONY: example test lint validate benchmark gpu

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

# On an NVIDIA GPU. The benchmark runs even if a test fails, so that one short visit shows both.
gpu: $(VENV)-$(CUDA)/gpu
	$(VENV)-$(CUDA)/bin/python -m benchmarks.gpu --machine
	mkdir -p output/gpu
	XLA_PYTHON_CLIENT_PREALLOCATE=false timeout 150 $(VENV)-$(CUDA)/bin/python -m pytest -q -n 4 \
		tests/cuda --junitxml=output/gpu/tests.xml; tests=$$?; \
	$(VENV)-$(CUDA)/bin/python -m benchmarks.gpu $(ARGS) && exit $$tests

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

$(VENV)-$(CUDA)/gpu: setup.cfg | $(VENV)-$(CUDA)/pyvenv.cfg
	$(VENV)-$(CUDA)/bin/python -m pip install -q -e . "jax[$(CUDA)]==0.10.2" asdex==0.5.1 \
		mpmath pytest pytest-xdist
	touch $@

.PRECIOUS: %/pyvenv.cfg
