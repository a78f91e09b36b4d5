# The tests beside PaddleNLP 2.8 and 3.0 and PaddleFormers. Their pins disagree with ours and with
# each other's, so each library has a folder of its own, which goes before the environment's.
PADDLENLP_NEEDS = numpy==1.26.4 'ml_dtypes<0.6' 'pyarrow<21' aistudio-sdk==0.2.6 'huggingface_hub<1' \
	datasets 'dill<0.3.5' 'multiprocess<=0.70.12.2' 'tokenizers<0.22' jieba blobfile colorlog \
	colorama seqeval regex tiktoken omegaconf rich typer fastapi uvicorn
PADDLEFORMERS_NEEDS = transformers==5.3.0 colorlog scikit-learn multiprocess datasets aistudio-sdk \
	regex tiktoken omegaconf GPUtil importlib_metadata binpacking orjson

build/paddlenlp2/.installed: PACKAGES = --no-deps paddlenlp==2.8.1
build/paddlenlp3/.installed: PACKAGES = --no-deps paddlenlp==3.0.0b4
build/paddleformers/.installed: PACKAGES = --no-deps paddleformers==1.2.0
build/paddlenlp-deps/.installed: PACKAGES = $(PADDLENLP_NEEDS)
build/paddleformers-deps/.installed: PACKAGES = $(PADDLEFORMERS_NEEDS)
LIBRARIES = $(foreach name, paddlenlp2 paddlenlp3 paddlenlp-deps paddleformers paddleformers-deps, \
	build/$(name)/.installed)
$(LIBRARIES): .venv/.installed
	$(BIN)/pip install --quiet --upgrade --no-compile --no-warn-conflicts --target $(@D) $(PACKAGES)
	touch $@

with_library = PYTHONPATH=$(CURDIR)/build/$(1):$(CURDIR)/build/$(2)-deps \
	PPNLP_HOME=$(CURDIR)/build/paddlenlp-cache
WITH_PADDLENLP2 = $(call with_library,paddlenlp2,paddlenlp)
WITH_PADDLENLP3 = $(call with_library,paddlenlp3,paddlenlp)
WITH_PADDLEFORMERS = $(call with_library,paddleformers,paddleformers)
# The environment's huggingface_hub has a pytest plug-in, which these libraries' older ones lack.
TEST_LIBRARY = $(BIN)/pytest -q --disable-warnings -p no:huggingface_hub --numprocesses 2 \
	--dist loadfile tests/libraries $(ARGS)

.PHONY: test-paddlenlp

test-paddlenlp: .venv/.extra-test core $(LIBRARIES)
	$(WITH_PADDLENLP3) $(TEST_LIBRARY)
	$(WITH_PADDLENLP2) $(TEST_LIBRARY)
	$(WITH_PADDLEFORMERS) $(TEST_LIBRARY)
