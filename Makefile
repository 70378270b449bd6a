PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: study test lab bench

study: $(READY)  ## Run every notebook and redraw figures/. ARGS="--scale demo" passes options.
	$(BIN)/fedlib notebooks $(ARGS)

test: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2 --dist loadscope --nbval --nbval-current-env tests notebooks

lab: $(READY)
	$(BIN)/jupyter lab notebooks

bench: $(READY) .peers/.installed
	TQDM_DISABLE=1 PYTHONPATH=.peers $(BIN)/python tests/benchmarks/bench.py $(ARGS)

$(READY): requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r requirements.txt
	touch $@

# The peers pin old releases of common packages, so they are kept out of the environment.
.peers/.installed: tests/benchmarks/peers.txt | $(READY)
	$(BIN)/python -m pip install --upgrade --no-deps --target .peers -r $<
	touch $@
