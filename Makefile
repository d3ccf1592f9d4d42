PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup train test test-all lint bench gpu-check

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

train: $(READY)
	$(BIN)/python -m app.train +recipe=quickstart $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest --numprocesses=2 --dist=worksteal -m "not long" $(ARGS)

test-all: $(READY)
	$(BIN)/python -m pytest --numprocesses=2 --dist=worksteal $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy app
	$(BIN)/lint-imports --no-cache

bench: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt trl
	$(BIN)/python -m benchmarks.speed $(if $(DATA),--data $(DATA)) $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.images)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.objectives $(if $(DATA),--data $(DATA)))
	$(if $(ARGS),,$(BIN)/python -m benchmarks.losses)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.converted)

# Installs nothing, so that it runs where there is no network.
GPU_PYTHON ?= $(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON))
gpu-check:
	$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)
