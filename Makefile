# Each target first sets up what it needs in .venv.
#
#   make serve ARGS="--port 9000"    ARGS goes to the server, to pytest or to the benchmark
#   make test PYTHON=python3.12      the interpreter that a new .venv is made from
#   make serve TORCH=cpu             the build of torch, cpu or cuda, whatever the machine has
#   make test INSTALLER=uv           installs with uv, not pip

PYTHON ?= python3
TORCH ?= $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo cuda || echo cpu)
TORCH := $(TORCH)

BIN := .venv/bin
INSTALLED := .venv/installed-$(TORCH)

.PHONY: serve install test lint format bench

serve: $(INSTALLED)-base
	exec $(BIN)/attnd serve $(ARGS)

install: $(INSTALLED)-dev

test: $(INSTALLED)-dev
	$(BIN)/python -m pytest $(ARGS)

lint: $(INSTALLED)-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)-dev
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

bench: $(INSTALLED)-bench
	$(BIN)/python -m benchmarks.gpu $(ARGS)

# The mark of a finished install. Those for the other build of torch are then no longer true.
$(INSTALLED)-%: pyproject.toml scripts/install.sh
	@sh scripts/install.sh "$(PYTHON)" $(TORCH) $(filter-out base,$*)
	@rm -f .venv/installed-$(filter-out $(TORCH),cpu cuda)-*
	@touch $@
