PYTHON ?= python3
BIN := .venv/bin
# For the targets that test another release of PyTorch. Each gets an environment of its own, of several gigabytes.
TORCH ?= 2.11.0
OTHER := .venvs/torch-$(TORCH)
CPP_TESTS := -m "not slow" $(addprefix tests/kernels/test_,kernels.py windows.py toolchains.py) \
	$(addprefix tests/compiler/test_,code_generator.py generated_operators.py)
CAPTURE_TESTS := tests/torch tests/rules/test_bound_functions.py $(addprefix tests/compiler/test_,custom_functions.py \
	plain_results.py departures.py compiled_modules.py around_compiled_calls.py subclasses.py torchscript.py explain.py)

.PHONY: run test test-slow test-cuda-on-host test-compilers test-capture test-torch test-triton lint docs

run: .venv/ready
	$(BIN)/curvgan hvp --backend autograd fast compiled --batch-size 16
	$(BIN)/python -m benchmarks.steps --families resnet --rounds 3

test: .venv/ready
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow"

test-slow: .venv/ready
	$(BIN)/pytest -n 2 --dist worksteal -m slow

# These run on a `cuda` device in the host's memory, which needs g++ and the CPU build of torch. docs/gpu.md has more.
test-cuda-on-host: .venv/ready
	$(BIN)/python -m pytest -p tests.helpers.host_cuda.installed -n 2 --dist worksteal -m cuda
	$(BIN)/python -m tests.helpers.host_cuda curvgan doctor --device cuda

# Clang; clang as on a Mac, with no OpenMP and 128-bit vectors; and GCC for AVX2. These name x86 processors.
test-compilers: .venv/ready
	CXX=clang++ $(BIN)/pytest -n 2 --dist worksteal $(CPP_TESTS)
	CXX="'$(CURDIR)/tests/helpers/clang_without_openmp' -march=x86-64-v2" $(BIN)/pytest -n 2 --dist worksteal $(CPP_TESTS)
	CXX="g++ -march=haswell" $(BIN)/pytest -n 2 --dist worksteal $(CPP_TESTS)

# The tests of all that patches PyTorch or reads its internals.
test-capture: $(OTHER)/ready
	$(OTHER)/bin/pytest -n 2 --dist worksteal -m "not slow" $(CAPTURE_TESTS)

test-torch: $(OTHER)/ready
	$(OTHER)/bin/pytest -n 2 --dist worksteal

test-triton: $(OTHER)/ready
	TRITON_INTERPRET=1 $(OTHER)/bin/pytest -n 2 --dist worksteal --triton -m triton

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Griffe reads the docstrings. Strict mode does not count its warnings, so they are looked for in the log.
docs: .venv/ready
	$(BIN)/zensical build --strict --clean 2>.venv/docs.log || { cat .venv/docs.log; exit 1; }
	! grep -E '^(griffe|mkdocstrings)' .venv/docs.log

.venv/ready: pyproject.toml setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $$(grep '^torch==' constraints.txt)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	# It asks for torchvision, which its Inception does not use, and which would replace the pinned torch.
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps torch-fidelity
	touch $@

$(OTHER)/ready: pyproject.toml setup.cfg constraints.txt
	$(PYTHON) -m venv $(OTHER)
	sed 's/^torch==.*/torch==$(TORCH)/' constraints.txt > $(OTHER)/constraints.txt
	$(OTHER)/bin/pip install --quiet --constraint $(OTHER)/constraints.txt --editable '.[dev]'
	touch $@
