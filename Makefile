PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-1.7B-Instruct
DRAFT ?= auto
BIN := $(VENV)/bin
models = "$(MODEL)" $(if $(DRAFT),--draft "$(DRAFT)")
# A file's tests share its fixtures, so each file stays in one process. tests/support/workers.py
# puts the files in order.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
# A marker's tests, without the time that it takes to import the files that have none.
marked = -m $(1) -o testpaths="$(shell grep -rlw --include='test_*.py' mark.$(1) tests | sort)"
# The tests' references for draft heads, chat templates and quantized folders. They are installed
# without their dependencies, which clash with ours, so no extra can name them.
REFERENCES := dflash==0.1.0 speculators==0.9.0 trl==1.20.0 compressed-tensors==0.21.0
# For deploy-check, from conda-forge. docs/contributing.md lists what else it needs.
RIGS := $(abspath $(VENV))/rigs
RIG_PACKAGES := kubernetes-server kubernetes-client kubernetes-helm etcd docker-compose prometheus
RIG_PROGRAMS := kube-apiserver kubectl helm etcd docker-compose prometheus
# For test-agents. aider has an environment of its own, since it pins all its dependencies.
AGENTS := $(abspath $(VENV))/agents
NPM_AGENTS := @openai/codex@0.177.4 opencode-ai@1.19.5 @anthropic-ai/claude-code@2.1.358
NPM_AGENTS += @continuedev/cli@1.5.47
PIP_AGENTS := aider-chat==0.86.2

# The tests start many processes, and each would compile the same modules again.
unexport PYTHONDONTWRITEBYTECODE
# Torch's and NumPy's spare threads would spin on the other worker's core.
test test-real test-browser test-torch test-generic test-absent: export OMP_NUM_THREADS := 1

.PHONY: help serve bench dist lint test test-real test-browser test-install test-torch gpu-check
.PHONY: gpu-bundle test-cluster test-generic test-absent test-agents deploy-check
# Two pips must not write one environment.
.NOTPARALLEL:

help:
	@echo "Each target installs what it needs into $(VENV), and passes ARGS=... on to its command."
	@awk -F ':.* ## ' '/^[a-z-]+:.* ## / { printf "  make %-13s %s\n", $$1, $$2 }' Makefile

serve: $(VENV)/.installed ## Serve a model: MODEL=... and DRAFT=... choose others
	$(BIN)/outrider serve $(models) $(ARGS)

bench: $(VENV)/.installed ## Measure what speculation gains here, with the same models
	$(BIN)/outrider bench $(models) $(ARGS)

dist: | $(BIN)/pip ## Build an sdist in dist/, and a wheel from it
	$(BIN)/pip install --quiet build
	$(BIN)/python -m build $(ARGS)

lint: $(VENV)/.installed-lint ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin
	$(BIN)/lint-imports

test: $(VENV)/.references ## Run the tests that need no download, on tiny random models
	$(PYTEST) $(ARGS)

test-real: $(VENV)/.references ## Real clients and small real models, a download of 4 GB
	$(PYTEST) $(call marked,real_model) $(ARGS)

test-browser: $(VENV)/.references $(VENV)/.installed-browser ## The page in browsers, and behind nginx
	$(BIN)/pytest -m browser tests/server/page $(ARGS)

test-install: ## Install the wheel, the git URL and the oldest dependencies afresh, and use each
	$(PYTHON) tests/package/installs.py $(ARGS)

test-torch: $(VENV)/.references $(VENV)/.installed-gpu ## The GPU back end, in Triton's interpreter
	TRITON_INTERPRET=1 $(PYTEST) -m "torch_backend and not real_model" $(ARGS)

gpu-check: $(VENV)/.references $(VENV)/.installed-gpu ## The same on a GPU, and a benchmark
	$(BIN)/python benchmarks/gpu/check.py $(ARGS)

gpu-bundle: | $(BIN)/pip ## Gather in dist/gpu-bundle what that check needs beside a PyTorch image
	$(BIN)/python benchmarks/gpu/bundle.py dist/gpu-bundle --references $(REFERENCES) $(ARGS)

test-cluster: $(VENV)/.references $(VENV)/.installed-ray ## Replicas on Ray clusters, on loopback
	$(BIN)/pytest -m cluster tests/cluster $(ARGS)

# Of the kernels' own tests, `make test` has run those that take the portable set as a parameter.
test-generic: $(VENV)/.references ## The kernels, as on a processor with no vector extensions
	OUTRIDER_INSTRUCTION_SET=portable $(PYTEST) -k "test_exactness.py or not ([portable or -portable)" \
		tests/jit tests/backends/cpu tests/engine/test_exactness.py $(ARGS)

test-absent: $(VENV)/.references ## The other instruction sets, with ARM under QEMU, and macOS
	$(BIN)/pytest --numprocesses 2 $(call marked,absent_set) $(ARGS)

test-agents: $(VENV)/.references $(AGENTS)/.installed ## Real coding agents, 2 GB from npm and PyPI
	AGENTS="$(AGENTS)/node_modules/.bin:$(AGENTS)/python/bin" $(BIN)/pytest -m agents tests/agents $(ARGS)

deploy-check: export PATH := $(RIGS)/bin:$(PATH)
deploy-check: $(VENV)/.references ## deploy/ before a real API server, Helm, Compose and Prometheus
	@test -d "$(CRDS)" || { echo "Give CRDS=FOLDER: docs/contributing.md lists its files"; exit 1; }
	@for name in $(RIG_PROGRAMS); do command -v $$name >/dev/null && continue; \
		command -v micromamba >/dev/null || { echo "Install $$name, or micromamba"; exit 1; }; \
		micromamba create --yes --quiet --prefix $(RIGS) --channel conda-forge $(RIG_PACKAGES) || exit 1; \
	done
	CRDS="$(CRDS)" $(BIN)/pytest -m deploy_rig tests/deploy $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Outrider needs Python 3.11 or newer; name one with PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	@touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@

$(AGENTS)/.installed: Makefile
	npm install --prefix $(AGENTS) --no-audit --no-fund $(NPM_AGENTS)
	$(PYTHON) -m venv $(AGENTS)/python
	$(AGENTS)/python/bin/pip install --quiet $(PIP_AGENTS)
	@touch $@

$(VENV)/.references: Makefile $(VENV)/.installed-test
	$(BIN)/pip install --quiet --no-deps $(REFERENCES)
	@touch $@
