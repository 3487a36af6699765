# Each target first sets up what it needs in .venv.
#
#   make serve ARGS="--port 9000"    ARGS goes to the server, pytest, the benchmark or uv's resolver
#   make test PYTHON=python3.12      the interpreter that a new .venv is made from
#   make serve TORCH=cpu             the build of torch, cpu or cuda, whatever the machine has
#   make test INSTALLER=uv           installs with uv, not pip
#   make test JOBS=0                 the processes that run tests; 0 is pytest's own

PYTHON ?= python3
# Empty unless the caller chose the build. If not, install.sh refuses a driver that is too old for it.
export NAMED_TORCH := $(TORCH)
TORCH ?= $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo cuda || echo cpu)
TORCH := $(TORCH)
# Each process starts servers of its own, so more than eight gain little.
JOBS ?= $(shell cores=$$(nproc); echo $$((cores < 8 ? cores : 8)))

BIN := .venv/bin
INSTALLED := .venv/installed-$(TORCH)
# By file, so that a file's servers, model and compiler start once.
PYTEST = $(BIN)/python -m pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder

.PHONY: serve install test test-all test-gpu lint format lock bench

serve: $(INSTALLED)-base
	exec $(BIN)/attnd serve $(ARGS)

install: $(INSTALLED)-dev

test: $(INSTALLED)-dev
	$(PYTEST) -m 'not slow and not gpu' $(ARGS)

test-all: $(INSTALLED)-dev
	$(PYTEST) $(ARGS)

# In one process, since some of these tests fill the GPU's memory or fault it.
test-gpu: JOBS = 0
test-gpu: $(INSTALLED)-dev
	@$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "attnd: torch finds no GPU")'
	$(PYTEST) -m gpu $(ARGS)

lint: $(INSTALLED)-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)-dev
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

# It needs only uv, so it also works while the lock and pyproject.toml disagree.
lock:
	PATH="$(CURDIR)/$(BIN):$$PATH" sh scripts/lock.sh $(ARGS)

bench: $(INSTALLED)-bench
	$(BIN)/python -m benchmarks.gpu $(ARGS)

# The mark of a finished install. Those for the other build of torch are then no longer true.
$(INSTALLED)-%: pyproject.toml requirements.lock scripts/install.sh
	@sh scripts/install.sh "$(PYTHON)" $(TORCH) $(filter-out base,$*)
	@rm -f .venv/installed-$(filter-out $(TORCH),cpu cuda)-*
	@touch $@
