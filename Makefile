PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
DEV_READY := .venv/.dev-installed
# The tests of one file share their servers, so a file stays on one core.
PARALLEL := -n auto --dist loadfile
export PATH := $(CURDIR)/.tools/bin:$(PATH)

.PHONY: demo test test-quick lint smoke laboratory bench bench-scale bench-verdict docs record-loki pins

demo: $(READY)
	@$(BIN)/opsagent investigate "why was order-service slow last night at 22:00?" --demo

test: $(DEV_READY)
	@scripts/install-test-tools
	$(BIN)/pytest $(PARALLEL)

test-quick: $(DEV_READY)
	$(BIN)/pytest $(PARALLEL) --quick -q -rfE

lint: $(DEV_READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

smoke: $(DEV_READY)
	scripts/smoke

# LAB=stack starts nginx, Postgres and Redis instead of the shop.
laboratory: $(DEV_READY)
	@scripts/install-test-tools
	@$(BIN)/python -m tests.laboratory $(LAB)

bench: $(DEV_READY)
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/prompts.py
	$(BIN)/python benchmarks/runbooks.py
	$(BIN)/python benchmarks/overheads.py
	$(BIN)/python benchmarks/mcp_calls.py

# Needs loki on PATH. Each runs even if the one before missed a target.
bench-scale: $(DEV_READY)
	@missed=0; for name in scale files cluster holmes; do \
		$(BIN)/python benchmarks/$$name.py || missed=1; done; exit $$missed

# Needs loki on PATH. CASES names folders of labelled cases for the rules to be tried on.
bench-verdict: $(DEV_READY)
	@missed=0; $(BIN)/python benchmarks/fleet.py || missed=1; \
		$(BIN)/python benchmarks/rules.py $(CASES) || missed=1; exit $$missed

# Rewrites the picture, the flag reference and the JSON schema from the running product.
docs: $(READY)
	$(BIN)/python scripts/generate_docs.py

# Needs loki on PATH. Run it after any change to the queries that the demo sends.
record-loki: $(DEV_READY)
	$(BIN)/pytest tests/demo/test_on_servers.py --record-loki

# The newest numpy for Python 3.11 has no wheel for 3.15, where pip would compile it.
pins:
	rm -rf .tools/pins
	$(PYTHON) -m venv .tools/pins
	.tools/pins/bin/pip install -q '.[dev]'
	.tools/pins/bin/pip list --format=freeze --exclude opsagent --exclude pip --exclude setuptools \
		| sed 's/^numpy==.*/&; python_version < "3.15"/' > constraints.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("opsagent needs Python 3.11 or later: run make with PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

$(READY): pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e .
	@touch $@

$(DEV_READY): pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[dev]'
	@touch $@ $(READY)
