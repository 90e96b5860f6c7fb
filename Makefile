# Each target sets up what it needs in $(VENV) first.
PYTHON ?= $(shell command -v python3 || command -v python)
VENV ?= .venv
SOAK ?= 10000

.PHONY: demo test lint soak sanitize
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-sycl
	$(VENV)/bin/gpudnn compare

test: $(VENV)/.has-sycl $(VENV)/.has-test
	$(VENV)/bin/pytest -n auto

soak: $(VENV)/.has-sycl $(VENV)/.has-test
	$(VENV)/bin/pytest -n auto tests/test_properties.py --soak $(SOAK)

sanitize: $(VENV)/.has-cuda $(VENV)/.has-test
	$(VENV)/bin/python ci/sanitize.py

lint: $(VENV)/.has-lint
	ci/lint $(VENV)

# One of the extras of pyproject.toml.
$(VENV)/.has-%: pyproject.toml
	$(PYTHON) ci/environments.py develop $(VENV) $*
	@touch $@
