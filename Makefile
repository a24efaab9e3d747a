PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
# A file stays with one worker, so that its runtime or server starts once. tests/quick.py orders the files.
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

# Without bytecode, each of the hundreds of processes that the tests start would compile the library again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo service test thorough quick lint format bench

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py

service: $(VENV)/.service
	$(BIN)/python -m uvicorn examples.service.app:app --workers 2

test: lint $(VENV)/.npm
	$(PYTEST)

thorough: lint $(VENV)/.npm
	$(PYTEST) --thorough

quick: lint
	$(PYTEST) --quick -r fE

lint: $(VENV)/.dev
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# A peer holds pydantic-ai at a release that is too old for our adapter, so the peers have an environment of their own.
bench:
	$(MAKE) VENV=$(VENV)-bench $(VENV)-bench/.bench
	$(VENV)-bench/bin/python -m benchmarks

# Dependency groups need pip 25.1.
$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) "pip>=25.1"
	$(PIP) --editable .
	touch $@

# pip would compile on one core, and the packages' own tests too. Some packages have files that do not compile.
$(VENV)/.dev: $(VENV)/.base
	$(PIP) --no-compile --editable ".[anthropic,langchain,mcp,openai,openai-agents,otel,postgres,pydantic-ai,temporal]" --group dev
	$(BIN)/python -m compileall -qq -j0 -x /tests/ $(VENV)/lib || true
	touch $@

# One test uses a real MCP server from npm, and skips without it.
$(VENV)/.npm: $(VENV)/.base
	-if command -v npm >/dev/null; then \
		npm install --silent --no-audit --ignore-scripts --prefix $(VENV) @modelcontextprotocol/server-filesystem \
		&& touch $@; \
	fi

$(VENV)/.service: $(VENV)/.base
	$(PIP) --editable ".[openai,otel]" --group service
	touch $@

$(VENV)/.bench: $(VENV)/.base
	$(PIP) --group bench
	touch $@
