PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: install demo test test-remote lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/vlm-lens demo --out out/demo

# The models are tiny, so two processes of one thread beat one of two.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile -m 'not remote'

# The server has no network, so the real model is fetched first.
test-remote: $(INSTALLED)
	$(BIN)/python -c 'import vlm_lens as vl; vl.load("HuggingFaceTB/SmolVLM-256M-Instruct")'
	OMP_NUM_THREADS=1 $(BIN)/python tests/ndif/serve.py $(BIN)/python -m pytest -q tests/test_remote_server.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
