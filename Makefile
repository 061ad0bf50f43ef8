PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO := runs/demo

.PHONY: install demo test cluster-test crash-test lint docs

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[test,tensorboard,serve,bench]"
	touch $@

demo: install
	rm -rf $(DEMO)
	$(BIN)/dgcnhn partition demo --parts 2 --config configs/demo.yaml --out $(DEMO)/parts
	PATH="$(abspath $(BIN)):$$PATH" RANKS=2 launch/single_node.sh $(DEMO)/parts --config configs/demo.yaml --out $(DEMO)/run
	$(BIN)/dgcnhn recommend $(DEMO)/run --user 0 1 -k 3

test: install
	$(BIN)/python -m pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

cluster-test: install
	@unshare --net --uts --mount ip link add type bridge || { echo "The cluster test needs root and iproute2." >&2; exit 1; }
	$(BIN)/python -m pytest --numprocesses 3 --maxschedchunk 1 tests/cluster/on_hosts.py

crash-test: install
	rm -rf build/crashes
	OMP_NUM_THREADS=1 NUMBA_THREADING_LAYER=workqueue $(BIN)/python tests/storage/crashes.py build/crashes

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/hadolint launch/Containerfile

docs: install
	$(BIN)/python docs/settings_tables.py
