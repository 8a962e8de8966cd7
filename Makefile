# Every target sets up .venv by itself. Pass PYTHON=<interpreter> to use an environment as it is, with no network.
.PHONY: demo test verify lint setup

ifndef PYTHON
PYTHON := .venv/bin/python
setup: .venv/installed
endif

export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

demo: setup
	$(PYTHON) examples/demo.py

test: setup
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest --numprocesses auto --maxprocesses 8 $(PYTEST_ARGS)
	@$(PYTHON) -m megatron_gdp determinism verify || echo "The tests passed. Stale or missing evidence does not fail them."

verify: setup
	$(PYTHON) -m megatron_gdp determinism verify

lint: setup
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

# uv fetches and unpacks PyTorch's gigabytes in parallel.
.venv/installed: pyproject.toml constraints.txt
	test -x .venv/bin/pip || python3.12 -m venv .venv
	$(PYTHON) -m pip install --quiet --constraint constraints.txt uv
	$(PYTHON) -m uv pip install --python $(PYTHON) --constraint constraints.txt --editable '.[dev]'
	touch $@
