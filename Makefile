PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-1.7B-Instruct
DRAFT ?= auto
BIN := $(VENV)/bin
# The tests' references for draft heads. Their pins clash with ours, so no extra can name them.
REFERENCES := dflash==0.1.0 speculators==0.9.0

.PHONY: serve bench test test-real test-generic test-absent lint

serve bench: $(VENV)/.installed
	$(BIN)/outrider $@ "$(MODEL)" $(if $(DRAFT),--draft "$(DRAFT)") $(ARGS)

test: $(VENV)/.references
	$(BIN)/pytest $(ARGS)

# Downloads 4 GB of small models, and runs real clients against a server process.
test-real: $(VENV)/.references
	$(BIN)/pytest -m real_model $(ARGS)

# As on a processor with no vector extensions, where only the portable kernels run.
test-generic: $(VENV)/.references
	NUMBA_CPU_NAME=generic $(BIN)/pytest tests/backends tests/engine/test_exactness.py $(ARGS)

# What can be checked of the instruction sets that this processor lacks.
test-absent: $(VENV)/.references
	$(BIN)/pytest -m absent_set $(ARGS)

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Outrider needs Python 3.11 or newer; name one with PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	@touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@

$(VENV)/.references: Makefile $(VENV)/.installed-test
	$(BIN)/pip install --quiet --no-deps $(REFERENCES)
	@touch $@
