PYTHON ?= python3
BIN := .venv/bin
PROTOS := $(wildcard proto/rankwatch/v1/*.proto)
export PATH := $(CURDIR)/$(BIN):$(PATH)
# uv compiles nothing, and without bytecode each start of torch takes several times as long.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test setup bench test-gpu gpu-pack test-long lint proto generate proto-baseline lock venv bcc debian

demo: venv bcc
	$(BIN)/python examples/demo.py $(if $(KEEP),--keep-running)

test: setup
	scripts/run-tests.sh

setup:
	$(MAKE) --jobs=2 venv debian
	$(BIN)/rankwatch stack fetch
	$(BIN)/python -m scripts.fetch_test_programs

bench: setup
	set -e; for benchmark in benchmarks/bench_*.py; do $(BIN)/python -m benchmarks.$$(basename $$benchmark .py); done

# With a pack, nothing is installed or fetched.
test-gpu: $(if $(wildcard gpu-pack),,venv bcc)
	scripts/test-gpu.sh $(ARGS)

gpu-pack: venv bcc
	$(BIN)/python -m scripts.pack_gpu_checks $(or $(FOR),3.12)

test-long: setup
	$(BIN)/pytest -m long

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m scripts.build_probe_libraries --check
	$(BIN)/buf lint proto
	$(BIN)/buf breaking proto --against proto/baseline.binpb
	set -e; fresh=$$(mktemp -d); trap 'rm -rf $$fresh' EXIT; $(call protoc,$$fresh); \
	diff -r -x __pycache__ -x __init__.py $$fresh/rankwatch/v1 rankwatch/v1 \
	|| { echo "Generated code is out of date: run make proto"; exit 1; }

protoc = $(BIN)/python -m grpc_tools.protoc -Iproto --python_out=$(1) --mypy_out=quiet:$(1) $(PROTOS) && \
	$(BIN)/python -m grpc_tools.protoc -Iproto --grpc_python_out=$(1) --mypy_grpc_out=quiet:$(1) $$(grep -l "^service " $(PROTOS))

proto: venv
	$(call protoc,.)

generate: proto
	$(BIN)/python -m deploy.monitoring
	$(BIN)/python -m scripts.write_metrics_doc
	$(BIN)/python -m scripts.write_config_doc
	$(BIN)/python -m scripts.build_probe_libraries

proto-baseline: venv
	$(BIN)/buf build proto --exclude-source-info -o proto/baseline.binpb

lock:
	$(BIN)/uv pip compile --quiet pyproject.toml --extra all --group dev --universal \
		--python-version 3.11 --no-header --no-annotate -o requirements.lock

venv: .venv/.installed

.venv/.installed: requirements.lock
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/pip install --quiet "$$(grep '^uv==' requirements.lock)"; }
	$(BIN)/uv pip install --quiet --python $(BIN)/python -r requirements.lock -e .
	@# Write the bytecode once, or every rank of the first job compiles torch for itself.
	$(BIN)/python -c "import torch._dynamo, torch.profiler" & $(BIN)/rankwatch up --help >/dev/null; wait
	touch $@

# PyPI's `bcc` is an unrelated package: BCC comes from the distribution.
bcc:
	scripts/install-debian.sh python3-bpfcc:/usr/lib/python3/dist-packages/bcc

debian: bcc
	scripts/install-debian.sh build-essential:cc iproute2:tc default-jre-headless:java chromium:chromium systemd:systemd-analyze
