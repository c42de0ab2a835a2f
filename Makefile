PYTHON ?= python3
REQUIRED_VERSION := $(shell cat .python-version)
# Expands to "True" if the interpreter $(1) exists and has at least REQUIRED_VERSION.
is_supported = $(filter True,$(shell $(1) -c \
  'import sys; print(sys.version_info >= tuple(map(int, "$(REQUIRED_VERSION)".split("."))))' 2>/dev/null))
VERSION_ERROR = Coevolve needs Python $(REQUIRED_VERSION) or newer, but $(PYTHON) is \
  $(or $(shell $(PYTHON) --version 2>/dev/null),not installed). Run make with PYTHON=/path/to/python$(REQUIRED_VERSION)

.PHONY: install demo test lint
install: .venv/installed

# A virtual environment of an older Python is replaced, because venv does not change the interpreter of an existing one.
.venv/installed: pyproject.toml constraints.txt .python-version
ifeq ($(call is_supported,.venv/bin/python),)
	$(if $(call is_supported,$(PYTHON)),,$(error $(VERSION_ERROR)))
	$(PYTHON) -m venv --clear .venv
endif
	@test -x .venv/bin/pip3 || .venv/bin/python -m ensurepip
	.venv/bin/python -m pip install --constraint constraints.txt --editable '.[local,mcp,parquet,postgres,repl,screens,dev]'
	touch $@

demo: install
	.venv/bin/coevolve demo $(ARGS)

test: install
	.venv/bin/python -m compileall -q coevolve
	.venv/bin/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: install
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports
