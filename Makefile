PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

MINUTES ?= 60
PYTEST := $(BIN)/pytest -n 2 --dist loadscope --nbval --nbval-current-env

.PHONY: study test test-avx2 lab bench kernels

study: $(READY)  ## Run every notebook and redraw figures/. ARGS="--scale demo" passes options.
	$(BIN)/fedlib notebooks $(ARGS)

test: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(PYTEST) tests notebooks

test-avx2: $(READY)  ## The engine and the notebooks again, as on a CPU without AVX-512.
	ONEDNN_MAX_CPU_ISA=AVX2 $(PYTEST) tests/engine notebooks

kernels: $(READY)  ## Train notebook 06's missing full-size runs, the most wanted first.
	$(BIN)/python notebooks/kernel_study.py $(MINUTES)

lab: $(READY)
	$(BIN)/jupyter lab --notebook-dir=. --LabApp.default_url=/lab/tree/notebooks/01_federations.ipynb $(ARGS)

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
