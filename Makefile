PYTHON ?= python3
BIN := .venv/bin

.PHONY: install train test test-long test-oldest soak lint bench bench-tail bench-width bench-overhead bench-turns bench-serving bench-images gpu-check gpu-kit

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# Extra overrides go in ARGS, as in: make train ARGS=trainer.experiment_name=again
train: install
	$(BIN)/python -m trainer.main --config-name quickstart $(ARGS)

# A process for each core, up to four, with one thread each.
SPREAD = --numprocesses logical --maxprocesses 4 --dist loadfile
test test-oldest soak: export OMP_NUM_THREADS = 1

test: install
	$(BIN)/python -m pytest $(SPREAD) $(ARGS)

test-long: install
	$(BIN)/python -m pytest -m long $(ARGS)

# The tests on the lower bounds of pyproject.toml.
OLDEST = .venv-oldest/bin/uv pip install --quiet --python .venv-oldest
test-oldest:
	$(PYTHON) -m venv --clear .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet uv
	$(OLDEST) --resolution lowest-direct --requirements pyproject.toml --extra all
	$(OLDEST) --editable . hatchling hypothesis openai pytest-xdist
	.venv-oldest/bin/python -m pytest $(SPREAD) $(ARGS)

soak: install
	$(BIN)/python -m pytest -m '' -k 'soak or test_parsers' --hypothesis-profile=long \
		--numprocesses 2 --dist worksteal --durations=11 $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# As in: make bench GSM8K=path/to/train.jsonl ARGS="--peers vllm". Without GSM8K, it comes from the hub.
BENCH = $(GSM8K) $(if $(MODEL),--model $(MODEL))

bench: install
	$(BIN)/python benchmarks/step.py $(BENCH) $(ARGS)
	$(BIN)/python benchmarks/long_tail.py $(BENCH) --workloads long-tail

bench-tail: install
	$(BIN)/python benchmarks/long_tail.py $(BENCH) $(ARGS)

bench-width bench-overhead bench-turns bench-serving bench-images: bench-%: install
	$(BIN)/python benchmarks/$*.py $(BENCH) $(ARGS)

DEVICE ?= cuda
REPORT ?= gpu-check.json
# A machine that has the kit and no installation uses its own Python, and needs no network.
OFFLINE := $(if $(wildcard .venv/installed),,$(wildcard .gpu-kit))

# As in: make gpu-check PARTS="kernels decode" DEVICE=cpu REPORT=/tmp/check.json
gpu-check: $(if $(OFFLINE),,install)
	$(if $(OFFLINE),$(PYTHON),$(BIN)/python) benchmarks/gpu_check.py --device $(DEVICE) --report $(REPORT) \
		$(if $(MINUTES),--minutes $(MINUTES)) $(PARTS)

# The antlr runtime is published as source only, and is pure Python.
gpu-kit:
	rm -rf .gpu-kit
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir .gpu-kit antlr4-python3-runtime==4.9.3
	$(PYTHON) -m pip download --quiet --no-deps --dest .gpu-kit --requirement benchmarks/gpu/kit.txt \
		--only-binary :all: --python-version 3.12 --platform manylinux2014_x86_64 --platform manylinux_2_28_x86_64
	du -sh .gpu-kit
