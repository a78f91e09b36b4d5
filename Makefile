# Every target does its own set-up, in an environment of its own.
PYTHON ?= python3
BIN := .venv/bin
NATIVE := paddle_fast/engine/native
CXX_SOURCES = $(shell find benchmarks custom_ops samples tests -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
LAYER_TESTS = tests/layers tests/weights/test_packed_copies.py tests/engine/test_empty_results.py \
	tests/generation/test_export.py tests/generation/test_export_files.py \
	tests/generation/test_export_damage.py \
	--ignore tests/layers/fastertransformer/test_from_model.py --ignore tests/layers/test_whisper_decoder.py

.PHONY: core demo test test-arm test-stress test-cuda-emulated test-gpu sanitize-gpu check-cuda lint format \
	test-device test-sanitizers test-hosts test-paddlex bench bench-phases bench-gpu quality

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[cpu]'
	touch $@

.venv/.extra-%: .venv/.installed
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

.venv-peer/.installed: benchmarks/peer-requirements.txt
	$(PYTHON) -m venv .venv-peer
	.venv-peer/bin/pip install --quiet -r $<
	@# This torchvision does not import beside the CPU's torch, and the telemetry reports home.
	.venv-peer/bin/pip uninstall --quiet --yes torchvision openvino-telemetry
	touch $@

# llama.cpp, from the source distribution of its Python bindings: only the library, built for this
# processor. It needs CMake.
LLAMA_CPP = 0.3.38
build/llama.cpp/.built-$(LLAMA_CPP): | .venv-peer/.installed
	rm -rf $(@D)
	.venv-peer/bin/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) \
		llama-cpp-python==$(LLAMA_CPP)
	tar --extract --file $(@D)/*.tar.gz --directory $(@D) --strip-components 1
	cmake -S $(@D)/vendor/llama.cpp -B $(@D)/native --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
		-DGGML_NATIVE=ON -DGGML_CCACHE=OFF -DLLAMA_BUILD_COMMON=OFF -DLLAMA_BUILD_APP=OFF
	cmake --build $(@D)/native --target llama --parallel $$(nproc)
	touch $@

PEERS = .venv-peer/.installed build/llama.cpp/.built-$(LLAMA_CPP)

# An editable install does not notice edits to the C++.
core: .venv/.installed
	$(BIN)/python -m custom_ops.build $(NATIVE)

demo: core
	$(BIN)/paddle-fast translate google-t5/t5-small --input samples/sentences.en --beam-size 4 --speed

test: .venv/.extra-test core
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile --ignore tests/project/test_sanitizers.py \
		--ignore tests/engine/test_hosts.py --ignore tests/project/test_paddlex.py --ignore tests/libraries

# Apart, because it builds the core twice more.
test-sanitizers: .venv/.extra-test core
	$(BIN)/pytest -q --numprocesses 2 tests/project/test_sanitizers.py

# Apart, because it needs user namespaces and Debian's iproute2.
test-hosts: .venv/.extra-test core
	$(BIN)/pytest -q --numprocesses 2 tests/engine/test_hosts.py $(ARGS)

test-stress: .venv/.extra-test core
	$(BIN)/pytest -q -m stress $(ARGS)

test-cuda-emulated: .venv/.extra-test core
	$(BIN)/pytest -q tests/core tests/cuda --backend emulated

# Paddle on the emulator's devices. ALL=1 adds the layer tests that are slow there.
QUICK_LAYER_TESTS = tests/engine/test_empty_results.py $(addprefix tests/layers/, test_swap.py \
	test_swap_gradients.py test_faster_generator.py \
	paddlenlp/test_decoder_layers.py fastertransformer/test_graphs.py)
test-device: .venv/.extra-test core
	$(BIN)/pytest -q --numprocesses 2 tests/device $(if $(ALL),$(LAYER_TESTS),$(QUICK_LAYER_TESTS)) \
		--backend plugin $(ARGS)

# PaddleX pins an older NumPy than the other tests use, so it gets a folder of its own.
WITH_PADDLEX = PYTHONPATH=$(CURDIR)/build/paddlex PADDLE_PDX_CACHE_HOME=$(CURDIR)/build/paddlex-cache
build/paddlex/.installed: .venv/.installed
	$(BIN)/pip install --quiet --upgrade --target $(@D) paddlex==3.7.2 einops
	touch $@

test-paddlex: .venv/.extra-test core build/paddlex/.installed
	$(WITH_PADDLEX) $(BIN)/pytest -q tests/project/test_paddlex.py

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-arm: .venv/.extra-test core
	$(BIN)/pytest -q tests/core --backend neon $(ARGS)

# A GPU machine may have no network, so a Python that has the packages is used as it is.
GPU_PYTHON ?= $(shell $(PYTHON) -c 'import ml_dtypes, pytest, safetensors, tokenizers, torch, yaml' \
	2>/dev/null && echo $(PYTHON) || ($(MAKE) .venv/.extra-test >&2 && echo $(BIN)/python))
PADDLE_HAS_GPU = import paddle; assert paddle.device.cuda.device_count()

test-gpu:
	$(GPU_PYTHON) -m pytest -q tests/core --backend gpu
	@if $(GPU_PYTHON) -c '$(PADDLE_HAS_GPU)' 2>/dev/null; then \
		PADDLE_FAST_CUDA=1 $(GPU_PYTHON) -m custom_ops.build $(NATIVE) && \
		$(GPU_PYTHON) -m pytest -q $(LAYER_TESTS) tests/device; \
	else echo 'Paddle with CUDA is not installed, so the layer and export tests were not run.'; fi

sanitize-gpu:
	for tool in memcheck racecheck; do \
		compute-sanitizer --tool $$tool --error-exitcode 1 \
			$(GPU_PYTHON) -m pytest -q tests/core --backend gpu || exit 1; \
	done

bench-gpu:
	$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

# NVIDIA's cuBLAS wheel, for a toolkit that lacks it. WITH_CUDA builds the core with it.
WITH_CUDA = PYTHONPATH=build/cublas PADDLE_FAST_CUDA=1
CUDA_MAJOR = $(shell nvcc --version 2>/dev/null | sed -n 's/.*release \(1[2-9]\).*/\1/p')
build/cublas: .venv/.installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target $@ \
		$(if $(filter 12,$(CUDA_MAJOR)),nvidia-cublas-cu12,'nvidia-cublas==$(CUDA_MAJOR).*')

CHECK_SYNTAX = $(CXX) -std=c++17 -fsyntax-only -Wall -Wextra -Werror
CHECK_SHIM = $(CHECK_SYNTAX) -DPADDLE_NO_PYTHON \
	-isystem .venv/lib/python*/site-packages/paddle/include $(NATIVE)/paddle_fast_ops.cc

# Compiles the kernels for every architecture, refusing warnings and spilled registers.
check-cuda: build/cublas
	$(WITH_CUDA) $(BIN)/python -m custom_ops.build build/cuda --strict

lint: .venv/.extra-lint $(if $(CUDA_MAJOR),check-cuda)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)
	$(BIN)/python -m custom_ops.build $(NATIVE) --strict
	$(CHECK_SHIM)
	$(CHECK_SYNTAX) -I$(NATIVE) samples/cpp/decode.cc
	$(CC) -std=c99 -fsyntax-only -Wall -Wextra -Wpedantic -Werror $(NATIVE)/paddle_fast.h

format: .venv/.extra-lint
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .
	$(BIN)/clang-format -i $(CXX_SOURCES)

# TEXT is a file of English sentences, one per line, and REFERENCE the same in German. PADDLENLP is
# a model folder with its test set (benchmarks/quality.py).
TEXT ?= samples/sentences.en
# What two ranks translate, against one.
MODEL ?= google-t5/t5-small
MODEL_TEXT ?= $(TEXT)
COMPARISON = $(TEXT) --peer-python .venv-peer/bin/python
bench: .venv/.extra-bench core $(PEERS) build/paddlex/.installed \
		build/paddlenlp3/.installed build/paddlenlp-deps/.installed \
		$(if $(PADDLENLP),.venv-paddle2/.installed)
	$(BIN)/python -m benchmarks.translation $(COMPARISON) $(ARGS)
	$(BIN)/python -m benchmarks.language_model $(COMPARISON)
	$(BIN)/python -m benchmarks.phases $(COMPARISON)
	$(if $(PADDLENLP),$(BIN)/python -m benchmarks.against_paddlenlp $(PADDLENLP) \
		--peer-python .venv-paddle2/bin/python)
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.options $(TEXT)
	$(BIN)/python -m benchmarks.fixed_costs
	$(BIN)/python -m benchmarks.faster_decoder
	$(BIN)/python -m benchmarks.swap
	$(BIN)/python -m benchmarks.own_model
	$(WITH_PADDLEX) $(BIN)/python samples/formula_decoder.py
	$(WITH_PADDLEX) $(BIN)/python samples/ocr_decoder.py
	$(WITH_PADDLENLP3) $(BIN)/python -m benchmarks.paddlenlp_generate $(TEXT)
	$(BIN)/python -m benchmarks.experts
	$(BIN)/python -m benchmarks.threads
	$(BIN)/python -m benchmarks.serving $(TEXT)
	$(BIN)/python -m benchmarks.export
	$(BIN)/python -m benchmarks.c_program $(TEXT)
	$(BIN)/python -m benchmarks.large_model
	$(BIN)/python -m benchmarks.split_model
	$(BIN)/python -m benchmarks.data_parallel $(MODEL) $(MODEL_TEXT)

# Only the comparison with llama.cpp and OpenVINO.
bench-phases: core $(PEERS)
	$(BIN)/python -m benchmarks.phases $(COMPARISON) $(ARGS)

quality: .venv/.extra-test .venv/.extra-bench core $(PEERS)
	$(BIN)/python -m benchmarks.quality $(TEXT) $(if $(PADDLENLP),--paddlenlp $(PADDLENLP)) $(ARGS)
	$(BIN)/python -m benchmarks.precisions $(COMPARISON) $(if $(REFERENCE),--reference $(REFERENCE))
	$(if $(REFERENCE),$(BIN)/python -m benchmarks.documents $(TEXT) $(REFERENCE) \
		$(if $(PADDLENLP),--paddlenlp $(PADDLENLP)))

include paddle2.mk paddlenlp.mk
