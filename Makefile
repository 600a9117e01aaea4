PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-slow lint

install: .venv/installed

.venv/installed: requirements.txt setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -r requirements.txt -e .
	touch $@

demo: install
	$(BIN)/mtrl train demo $(ARGS)

test: install
	$(BIN)/pytest -q -n 2 --dist loadfile $(ARGS)

# The longest training tests, each study at toy sizes and, with their extra, the notebooks.
test-slow: install
	$(BIN)/pytest -q -n 2 -m slow $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
