# The layer and export tests on Paddle 2.6.2, with PaddleNLP's plain-Paddle classes as a reference.
# The GPU build of Paddle runs them on the CPU where there is no GPU. It needs Python 3.10 to 3.12.
# Where there is nvcc, the core and the ops are built with CUDA.
PADDLE2_TESTS = $(LAYER_TESTS) tests/project/test_samples.py tests/cli/test_doctor_trials.py \
	tests/families/test_paddle_libraries.py $(addprefix tests/libraries/test_, accelerate.py models.py) \
	$(addprefix tests/engine/test_, stress.py gpu_build.py nvidia_wheels.py)

# The gpu extra adds cuDNN and cuBLAS, 1.8 GB that only a machine with a GPU can use.
PADDLE2 = $(if $(shell command -v nvidia-smi),--editable '.[gpu]',paddlepaddle-gpu==2.6.2)

.PHONY: test-paddle2 test-paddle2-quick

.venv-paddle2/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-paddle2
	.venv-paddle2/bin/pip install --quiet --editable '.[paddlenlp]' $(PADDLE2) hypothesis pytest
	touch $@

test-paddle2: .venv-paddle2/.installed $(if $(CUDA_MAJOR),build/cublas)
	$(if $(CUDA_MAJOR),$(WITH_CUDA)) .venv-paddle2/bin/python -m custom_ops.build $(NATIVE)
	@# The tests that need PaddleNLP would be skipped if it did not import.
	.venv-paddle2/bin/python -c 'import zlib, paddlenlp'
	.venv-paddle2/bin/pytest -q --disable-warnings $(PADDLE2_TESTS) $(ARGS)

test-paddle2-quick: PADDLE2_TESTS = $(addprefix tests/generation/test_, export.py export_damage.py) \
	tests/layers/test_swap.py tests/layers/test_faster_generator_graphs.py \
	$(addprefix tests/engine/test_, gpu_build.py nvidia_wheels.py empty_results.py) \
	$(addprefix tests/layers/paddlenlp/test_, decoder_layers.py against_paddlenlp.py)
test-paddle2-quick: test-paddle2
