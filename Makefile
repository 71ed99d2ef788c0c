PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs

demo: .venv/.has-demo
	$(BIN)/sb3-sail demo

test: .venv/.has-dev
	$(BIN)/python -m pytest --numprocesses auto --dist worksteal

lint: .venv/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/.has-dev
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet docs site

$(BIN)/python:
	$(PYTHON) -m venv .venv

.PRECIOUS: .venv/.has-%
.venv/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[$*]" \
	|| (echo "The tested versions do not exist for this Python or platform. Taking the newest that do." \
	&& $(BIN)/python -m pip install --editable ".[$*]")
	touch $@
