# Every target does its own set-up, in an environment of its own.
PYTHON ?= python3
BIN := .venv/bin
NATIVE := paddle_fast/ops/native
CXX_SOURCES = $(shell find custom_ops tests -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

.PHONY: core demo test lint format bench quality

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
	touch $@

# An editable install does not notice edits to the C++.
core: .venv/.installed
	$(BIN)/python custom_ops/build.py $(NATIVE)

demo: core
	$(BIN)/paddle-fast translate google-t5/t5-small --input samples/sentences.en --beam-size 4 --speed

test: .venv/.extra-test core
	$(BIN)/pytest -q

lint: .venv/.extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)
	$(BIN)/python custom_ops/build.py $(NATIVE) --strict
	$(CXX) -std=c++17 -fsyntax-only -Wall -Wextra -Werror -DPADDLE_NO_PYTHON -Icustom_ops/core \
		-isystem $$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/paddle/include \
		custom_ops/ops/ops.cc

format: .venv/.extra-lint
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .
	$(BIN)/clang-format -i $(CXX_SOURCES)

# TEXT is a file of English sentences, one per line.
TEXT ?= samples/sentences.en
bench: core .venv-peer/.installed
	$(BIN)/python -m benchmarks.translation $(TEXT) --peer-python .venv-peer/bin/python $(ARGS)
	$(BIN)/python -m benchmarks.faster_decoder

quality: .venv/.extra-test core
	$(BIN)/pip install --quiet sacrebleu
	$(BIN)/python -m benchmarks.quality $(TEXT) $(ARGS)
