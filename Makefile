PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
# Modules are compiled when first imported: most of torch's never are.
unexport PYTHONDONTWRITEBYTECODE
SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.PHONY: demo test test-arm test-lab test-node bench manual model

DEMO = examples/demo
OUT = build/demo

demo: $(VENV)/installed-test
	@mkdir -p $(OUT)
	iotctl detect builtin $(DEMO)/detect.pcap.zst --format table
	iotctl extract $(DEMO)/train.pcap.zst | iotctl label --rules $(DEMO)/rules.csv | \
	  iotctl impute-knn | iotctl mi-select --top 24 | iotctl balance | \
	  iotctl train -m cnn-lstm -m gbdt | iotctl ensemble | \
	  iotctl evaluate --report $(OUT)/report.html | iotctl export -o $(OUT)/model.pt
	iotctl detect $(OUT)/model.pt $(DEMO)/detect.pcap.zst --format table

test: $(VENV)/installed-test
	ruff check .
	ruff format --check .
	python -m tools.compile_kernels & mypy && wait $$!
	pytest -n 2 --dist loadfile

# Exported models and detect on emulated Raspberry Pi CPUs. Needs Debian and micromamba.
test-arm: $(VENV)/installed-test .arm/python
	IOTCTL_ARM_PYTHON=$(abspath .arm/python) pytest tests/test_arm.py

# tcpdump and detect in isolated network namespaces. Needs root.
test-lab: $(VENV)/installed-test
	IOTCTL_LAB=1 pytest tests/test_fog_node.py

# The fog node's installer in a clean Debian root. Needs root, debootstrap and the lab's programs.
test-node: $(VENV)/installed-test
	IOTCTL_NODE_CACHE=build/debian-root pytest -s tests/test_node_install.py

BENCHMARKS = commands functions extract import_csv prepare models networks scoring detect pipeline jobs scale
bench: $(VENV)/installed-bench
	for name in $(BENCHMARKS); do python -m benchmarks.$$name; done

# The packaged model, from simulate and train alone.
model: $(VENV)/installed-test
	bash tools/build-model.sh

manual: $(VENV)/installed-test
	python -m tools.manual

$(VENV)/installed-%: pyproject.toml
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --no-compile --editable '.[$*]'
	touch $@

.arm/python: tests/arm-python.sh
	bash $< .arm
