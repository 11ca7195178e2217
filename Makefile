PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt --editable
ACTIVE := PATH="$(CURDIR)/$(BIN):$$PATH"

.PHONY: demo tour install docs test

demo: .venv/light.done
	$(ACTIVE) examples/demo.sh demo

tour: .venv/train.done
	$(ACTIVE) examples/tour.sh tour

install: .venv/dev.done

docs: .venv/dev.done
	$(BIN)/python scripts/generate_reference.py

test: .venv/dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/generate_reference.py --check
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/light.done: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) .
	touch $@

.venv/train.done .venv/dev.done: .venv/%.done: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) '.[$*]'
	touch $@ .venv/light.done
