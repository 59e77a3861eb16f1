PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-1.7B-Instruct
DRAFT ?= auto
BIN := $(VENV)/bin
# A file's tests share its fixtures, so each file stays in one process. tests/support/workers.py
# puts the files in order.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
# A marker's tests, without the time that it takes to import the files that have none.
marked = -m $(1) -o testpaths="$(shell grep -rlw --include='test_*.py' mark.$(1) tests | sort)"
# The tests' references for draft heads. Their pins clash with ours, so no extra can name them.
REFERENCES := dflash==0.1.0 speculators==0.9.0
# For deploy-check, from conda-forge. docs/contributing.md lists what else it needs.
RIGS := $(abspath $(VENV))/rigs
RIG_PACKAGES := kubernetes-server kubernetes-client kubernetes-helm etcd docker-compose prometheus
RIG_PROGRAMS := kube-apiserver kubectl helm etcd docker-compose prometheus

# The tests start many processes, and each would compile the same modules again.
unexport PYTHONDONTWRITEBYTECODE
# Torch's and NumPy's spare threads would spin on the other worker's core.
test test-real test-browser test-generic test-absent: export OMP_NUM_THREADS := 1

.PHONY: serve bench test test-real test-browser test-torch gpu-check test-cluster test-generic test-absent deploy-check lint

serve bench: $(VENV)/.installed
	$(BIN)/outrider $@ "$(MODEL)" $(if $(DRAFT),--draft "$(DRAFT)") $(ARGS)

test: $(VENV)/.references
	$(PYTEST) $(ARGS)

# Downloads 4 GB of small models, and runs real clients against a server process.
test-real: $(VENV)/.references
	$(PYTEST) $(call marked,real_model) $(ARGS)

# The torch back end on CPU tensors, and its kernels in Triton's interpreter.
test-torch: $(VENV)/.references $(VENV)/.installed-gpu
	TRITON_INTERPRET=1 $(PYTEST) -m "torch_backend and not real_model" $(ARGS)

# The same tests and more on a GPU, and then a benchmark. It downloads no model.
gpu-check: $(VENV)/.references $(VENV)/.installed-gpu
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch sees no GPU")'
	TEST_DEVICE=cuda OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses logical --maxprocesses 12 \
		-m "torch_backend and not real_model" $(ARGS)
	$(BIN)/python benchmarks/gpu.py

# The page, in the Chromium on PATH.
test-browser: $(VENV)/.references $(VENV)/.installed-browser
	@command -v chromium >/dev/null || { echo "Install Chromium, so that chromium is on PATH"; exit 1; }
	$(BIN)/pytest -m browser tests/server/page $(ARGS)

# Starts Ray clusters on loopback.
test-cluster: $(VENV)/.references $(VENV)/.installed-ray
	$(BIN)/pytest -m cluster tests/cluster $(ARGS)

# As on a processor with no vector extensions, where only the portable kernels run.
test-generic: $(VENV)/.references
	NUMBA_CPU_NAME=generic $(PYTEST) tests/backends tests/engine/test_exactness.py $(ARGS)

# What can be checked of the instruction sets that this processor lacks.
test-absent: $(VENV)/.references
	$(BIN)/pytest --numprocesses 2 $(call marked,absent_set) $(ARGS)

# deploy/ before a real API server, Helm, Compose and Prometheus, and the Dockerfile's steps.
deploy-check: export PATH := $(RIGS)/bin:$(PATH)
deploy-check: $(VENV)/.references
	@test -d "$(CRDS)" || { echo "Give CRDS=FOLDER: docs/contributing.md lists its files"; exit 1; }
	@for name in $(RIG_PROGRAMS); do command -v $$name >/dev/null && continue; \
		command -v micromamba >/dev/null || { echo "Install $$name, or micromamba"; exit 1; }; \
		micromamba create --yes --quiet --prefix $(RIGS) --channel conda-forge $(RIG_PACKAGES) || exit 1; \
	done
	CRDS="$(CRDS)" $(BIN)/pytest -m deploy_rig tests/deploy $(ARGS)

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
