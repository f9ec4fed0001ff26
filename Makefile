# Every target sets up what it needs, in .venv.
PYTHON ?= python3
CONDA ?= micromamba
BIN := .venv/bin
PROTOS := $(wildcard protos/stepgate_protos/v1/*.proto)
PROTOC = .venv/protoc/bin/python -m grpc_tools.protoc -Iprotos --python_out=$(1) --pyi_out=$(1) \
	--grpc_python_out=$(1) $(PROTOS)
# The tests start hundreds of processes, and each would compile every module again.
unexport PYTHONDONTWRITEBYTECODE
PYTEST := $(BIN)/python -m pytest -n 2
VERSION_TESTS ?= tests/jobs/test_main_job.py tests/adapters/torch/test_findings.py

.PHONY: demo test test-faults test-frameworks test-stacks test-browser test-slow test-oldest \
	test-newest bench lint docs stubs

demo: .venv/demo.stamp
	$(BIN)/stepgate demo

test: .venv/dev.stamp
	$(PYTEST)

test-faults: .venv/dev.stamp
	$(PYTEST) -m slow tests/faults tests/access

test-frameworks: .venv/dev.stamp .venv/dev-frameworks.stamp
	$(PYTEST) -m frameworks

test-stacks: .venv/dev.stamp .venv/dev-stacks.stamp
	$(PYTEST) -m stacks

test-slow: .venv/dev.stamp .venv/dev-stacks.stamp
	$(PYTEST) -m slow

test-oldest: .versions/oldest.stamp
test-newest: .versions/newest.stamp
test-oldest test-newest: test-%:
	.versions/$*/bin/stepgate demo < /dev/null | grep 'rank 2 · step 37 · forward · loss/Log'
	.versions/$*/bin/python -m pytest -n 2 $(VERSION_TESTS)

bench: .venv/dev.stamp .venv/dev-frameworks.stamp .venv/dev-stacks.stamp
	$(BIN)/python -m benchmarks $(CASES)

test-browser: .venv/dev.stamp
	$(PYTEST) -m browser tests/web

lint: .venv/dev.stamp .venv/protoc
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(call PROTOC,$$fresh) && \
	diff -r -x '*.proto' -x __init__.py -x __pycache__ \
		"$$fresh/stepgate_protos/v1" protos/stepgate_protos/v1 || \
	{ echo "The stubs are stale: run 'make stubs'."; exit 1; }

docs:
	$(BIN)/python -m stepgate_server.commands.reference > docs/commands.md
	$(BIN)/python -m stepgate_server.rules.reference docs/findings.md

stubs: .venv/protoc
	$(call PROTOC,protos)

# Stubs load under every later protobuf, so they come from the compiler of the oldest supported one.
.venv/protoc: | $(BIN)/python
	$(PYTHON) -m venv $@.new
	$@.new/bin/python -m pip install --quiet grpcio-tools==1.62.3
	mv $@.new $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

# An environment that trains, and then Stepgate in it. The install must change nothing that was there.
.versions/%.stamp: tests/versions/%.yml pyproject.toml
	@command -v $(CONDA) > /dev/null || \
	{ echo "Other versions of PyTorch come from conda-forge: install $(CONDA)."; exit 1; }
	rm -rf .versions/$*
	$(CONDA) env create --quiet --yes --prefix $(CURDIR)/.versions/$* --file $<
	.versions/$*/bin/pip list --format freeze > .versions/$*.before
	.versions/$*/bin/pip install --quiet --editable '.[demo,dev-tests]'
	@! .versions/$*/bin/pip list --format freeze | grep -vxFf - .versions/$*.before || \
	{ echo "The install replaced the packages above."; exit 1; }
	touch $@
