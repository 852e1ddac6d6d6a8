PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench docs

demo: .venv/installed  ## Train a small model on this machine
	$(BIN)/launch hardware=local

test: lint  ## Lint, then run every test
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed  ## Time a step against TRL's GRPOTrainer
	$(BIN)/python -m benchmarks.step_speed

docs: .venv/installed  ## Rewrite docs/settings.md from the schema
	$(BIN)/python -m launcher.config.reference > docs/settings.md

# torch goes first, because DeepSpeed's set-up looks for it. pip would compile on one core, so compileall does it on
# all; some packages ship files that are not for this Python, and do not compile.
.venv/installed: pyproject.toml tested-versions.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile $$(grep '^torch==' tested-versions.txt)
	$(BIN)/pip install --quiet --no-compile --constraint tested-versions.txt --editable '.[dev,quantization]'
	$(BIN)/python -m compileall -qq -j 0 -x /tests/ .venv/lib || true
	touch $@
