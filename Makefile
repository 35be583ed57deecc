PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Libraries are installed uncompiled, which is quicker, so their first import must be allowed to keep its work.
unexport PYTHONDONTWRITEBYTECODE

# PyPI's torch is built for CUDA 13, which needs NVIDIA's driver 580. An older driver gets the CUDA 12 build.
OLD_DRIVER = $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | awk '/^[0-9]/ && $$1 + 0 < 580')
TORCH_INDEX ?= $(if $(OLD_DRIVER),https://download.pytorch.org/whl/cu126)
PIP = $(BIN)/pip install --quiet --no-compile --constraint constraints.txt

# The catalog may hold other runs already.
DEMO_RUN = SELECT run FROM runs WHERE model = 'HuggingFaceTB/SmolLM2-360M' AND operator = 'add' AND prompts = 1600 \
	AND operand_hi = 39 AND template_name = 'few-shot' AND NOT untrained AND dictionary IS NULL ORDER BY created

.PHONY: demo install test lint

demo: install
	$(BIN)/neuroncat ingest --operands 0-39 --template few-shot
	@$(BIN)/neuroncat replay --labels 100 --sample 100 --run "$$($(BIN)/neuroncat sql --format csv "$(DEMO_RUN)" | tail -n 1)"
	@echo "Browse it with: $(BIN)/neuroncat app"

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt Makefile
	$(PYTHON) -m venv $(VENV)
	$(if $(TORCH_INDEX),$(PIP) --upgrade --index-url $(TORCH_INDEX) torch)
	$(PIP) --editable ".[dev]"
	touch $@

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

# mypy finds the three packages through a scratch folder that has the name they install under.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/mypy/neuroncat
	ln -sf $(addprefix ../../../,__init__.py __main__.py app catalog ingest) build/mypy/neuroncat
	cd build/mypy && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml --package neuroncat
