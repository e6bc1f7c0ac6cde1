# Every target sets up what it needs, in .venv and build/, and rebuilds what has changed.
#
#   make train           train a small model       ARGS='--help' shows the options
#   make test            run every test            ARGS go to pytest
#   make bench           check and time operators  ARGS='--list' shows the cases
#   make install         build, and put the tercet command in .venv/bin
#   make lint            run the formatters' checks, the linters and mypy
#   make sanitize        run small GPU cases under compute-sanitizer
#   make emulate         run them on the CPU       see docs/emulator.md
#   make fuzz            call every operator on hostile arguments, under ASan and UBSan
#   make test-install    try the wheel, the sdist and the git URL in fresh environments
#   make test-mindspore  see docs/mindspore.md
#   make clean           remove what was built, but keep .venv

PYTHON ?= python3
VENV ?= .venv
BUILD ?= build/make

# CMakeLists.txt describes these.
TERCET_CUDA ?= AUTO
TERCET_TESTS ?= AUTO
TERCET_EMULATOR ?= AUTO
TERCET_STRICT ?= OFF
TERCET_CPU_LEVEL ?= x86-64-v3
OPTIONS = TERCET_CUDA TERCET_TESTS TERCET_EMULATOR TERCET_STRICT TERCET_CPU_LEVEL

# The calls of each operator in `make fuzz`.
TERCET_FUZZ_TRIALS ?= 5000
SANITIZERS = -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all

BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip install --disable-pip-version-check
CUDA_ROOT = $(shell sed -n 's/^TERCET_CUDA_ROOT:INTERNAL=//p' $(BUILD)/CMakeCache.txt)
CPP_TESTS = $(shell test -f $(BUILD)/CTestTestfile.cmake && echo found)
UNBUILT = $(if $(CPP_TESTS),$(if $(wildcard $(BUILD)/tests/emulator),,tests/emulator/%),tests/%)
CONFIGURE = $(BIN)/cmake -S . -G Ninja --log-level=NOTICE \
  -DCMAKE_MAKE_PROGRAM="$(abspath $(BIN))/ninja" -DPython_EXECUTABLE="$(abspath $(BIN))/python"
sources = $(shell find include src tests $(wildcard examples) -name '*.$(1)')
TIDY = xargs -P $(shell nproc) -I {} $(BIN)/clang-tidy --quiet {}

.PHONY: install train test bench lint sanitize emulate fuzz test-install test-mindspore clean \
  configure
.NOTPARALLEL: # two pips must not share an environment; Ninja still uses every core

install: configure
	$(BIN)/cmake --build $(BUILD) --target tercet_python
	$(BIN)/cmake --install $(BUILD) --component python --prefix python

train bench: install
	$(BIN)/tercet $@ $(ARGS)

test: $(VENV)/.test $(VENV)/.megatron install
	$(BIN)/cmake --build $(BUILD)
	$(if $(CPP_TESTS),$(BIN)/ctest --test-dir $(BUILD) --output-on-failure --no-tests=error,\
	  @echo 'Skipping the C++ tests: they need GoogleTest (libgtest-dev on Debian).')
	$(BIN)/python -m pytest $(ARGS)

test-mindspore: $(VENV)/.test $(VENV)/mindspore/.ready install
	PYTHONPATH="$(abspath $(VENV))/mindspore$${PYTHONPATH:+:$$PYTHONPATH}" \
	  $(BIN)/python -m pytest --numprocesses 0 --dist no tests/ops/test_mindspore.py $(ARGS)

# Without PyTorch's cache each tensor is an allocation of its own, so memcheck sees its bounds.
sanitize: $(VENV)/.test install
	for tool in memcheck racecheck; do \
	  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
	    --kernel-name kns=tercet $(BIN)/python -m pytest -m sanitize $(ARGS) || exit; \
	done

emulate: $(VENV)/.test install
	$(BIN)/cmake --build $(BUILD) --target tercet_emulated $(if $(CPP_TESTS),emulator_tests)
	$(if $(CPP_TESTS),$(BUILD)/tests/emulator/emulator_tests --gtest_brief=1)
	install $(BUILD)/tests/emulator/libtercet_emulated.so tests/emulator/
	TERCET_EMULATE=1 $(BIN)/python -m pytest $(or $(ARGS),-m 'sanitize and gpu')

# All the C++ tests, without NDEBUG, so that Eigen checks its sizes. On an abort, they name the seed.
fuzz: $(VENV)/.build
	$(CONFIGURE) -B build/fuzz -DTERCET_CUDA=OFF -DTERCET_TESTS=ON -DCMAKE_BUILD_TYPE=Fuzz \
	  -DTERCET_CPU_LEVEL=$(TERCET_CPU_LEVEL) \
	  -DCMAKE_CXX_FLAGS_FUZZ='-Og -g1 -D_GLIBCXX_ASSERTIONS $(SANITIZERS)'
	$(BIN)/cmake --build build/fuzz --target tercet_tests tercet_fuzz
	ASAN_OPTIONS=abort_on_error=1 UBSAN_OPTIONS=abort_on_error=1:print_stacktrace=1 \
	  TERCET_FUZZ_TRIALS=$(TERCET_FUZZ_TRIALS) $(BIN)/ctest --test-dir build/fuzz -E '^Package' \
	  --parallel $(shell nproc) --output-on-failure --no-tests=error $(ARGS)

# It needs no build of its own, and so leaves out tests/conftest.py.
test-install: $(VENV)/.test-install
	$(BIN)/python -m pytest --confcutdir tests/install tests/install $(ARGS)

# clang-tidy sees headers through the files that include them. It borrows the compiler's omp.h, and
# cannot read nvcc's flags.
lint: $(VENV)/.lint configure
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@echo clang-format
	@$(BIN)/clang-format --dry-run --Werror $(foreach type,h cpp cuh cu,$(call sources,$(type)))
	@echo clang-tidy, on C++
	@printf '%s\n' $(filter-out $(UNBUILT),$(call sources,cpp)) | \
	  $(TIDY) -p $(BUILD) --extra-arg=-idirafter$(shell $(CXX) -print-file-name=include)
	@echo clang-tidy, on CUDA $(if $(CUDA_ROOT),,is skipped: nvcc was not found)
	@$(if $(CUDA_ROOT),printf '%s\n' $(call sources,cu) | $(TIDY) -- -std=c++20 -Iinclude -Isrc \
	  -DTERCET_WITH_CUDA=1 -xcuda --cuda-host-only -Wno-unknown-cuda-version \
	  --cuda-path=$(CUDA_ROOT) -isystem $(CUDA_ROOT)/include/cccl -include .ci/tidy.cuh)

clean:
	rm -rf $(BUILD) build/fuzz build/python dist python/tercet/*.so tests/emulator/*.so

configure: $(VENV)/.package
	$(CONFIGURE) -B $(BUILD) -DTERCET_PYTHON=ON \
	  $(foreach option,$(OPTIONS),-D$(option)=$($(option)))

# The Python half and its dependencies; `install` puts the compiled half beside it. With no file
# listed, the package is found by its folder, so modules can move without another install.
$(VENV)/.package: $(VENV)/.build
	$(PIP) --no-build-isolation -C wheel.cmake=false -C 'wheel.exclude=*' --editable .
	@touch $@

$(addprefix $(VENV)/.,build test test-install lint): $(VENV)/.%: pyproject.toml $(VENV)/.pip
	$(PIP) --group $*
	@touch $@

# Megatron-Core asks for Python 3.12, but has wheels for 3.11, and the tests supply what that lacks.
$(VENV)/.megatron: pyproject.toml $(VENV)/.pip
	$(PIP) --no-deps --ignore-requires-python --group megatron
	@touch $@

# MindSpore needs an older NumPy, so it has a folder of its own, which goes first on the path.
$(VENV)/mindspore/.ready: pyproject.toml $(VENV)/.pip
	rm -rf $(@D)
	$(PIP) --no-compile --no-warn-conflicts --target $(@D) --group mindspore
	@touch $@

# Dependency groups came with pip 25.1.
$(VENV)/.pip:
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP) 'pip>=25.1'
	@touch $@
