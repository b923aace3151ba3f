# Each target makes the virtual environment that it needs.
PYTHON ?= python3
export TF_CPP_MIN_LOG_LEVEL ?= 2

.PHONY: demo test test-all test-tpu lint bench docs

demo: .venv-demo/installed
	.venv-demo/bin/python examples/char_transformer.py

test: .venv/installed
	.venv/bin/python -m pytest -q -n 2 --dist loadfile

test-all: .venv/installed
	.venv/bin/python -m pytest -q -m 'not tpu'

test-tpu: .venv/installed
	sh tests/tpu/run.sh .venv/bin/python

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

bench: .venv/installed
	.venv/bin/python -m benchmarks

docs: .venv/installed
	.venv/bin/python -m docs.generate_ops

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python -m pip install -q -e .
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install -q -e '.[test,lint,bench,keras-hub]'
	touch $@
