PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NEMO_VENV ?= .venv-nemo
WHISPER_CPP ?= runs/bench/whisper.cpp
OUT ?= runs/demo

.PHONY: install demo test lint bench check-gpu check-ranks check-slurm check-install check-nemo check-canary check-turbo demo-corpus replay-corpus settings-doc

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@

demo: install
	$(BIN)/nemo-like train model.pretrained=openai/whisper-tiny data.train=examples/demo/train.jsonl \
		data.test=examples/demo/test.jsonl trainer.max_epochs=4 out=$(OUT)

# The tests' models are too small to gain from threads, so each process gets one.
test: install browser
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# DATA is clips of your own, and FLAGS are those of `python -m benchmarks.run --help`.
# An empty NEMO_VENV leaves NeMo out, and an empty WHISPER_CPP times PyPI's build, which has only AVX2.
bench: install $(WHISPER_CPP) $(if $(NEMO_VENV),$(NEMO_VENV)/.installed)
	$(BIN)/python -m benchmarks.run $(DATA) $(if $(NEMO_VENV),--nemo-python $(NEMO_VENV)/bin/python) \
		$(if $(SHORT_WINDOW),--short-window $(SHORT_WINDOW)) $(FLAGS)

# Built for this processor, with the fast matrix products that whisper.cpp leaves out by default.
runs/bench/whisper.cpp: | install
	GGML_LLAMAFILE=ON $(BIN)/python -m pip install --quiet \
		--no-deps --no-cache-dir --no-binary pywhispercpp --target $@ pywhispercpp==1.5.1

# It installs nothing, so that it works with no network. STEPS chooses some, and JSON names the results' file.
check-gpu:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m benchmarks.check_gpu $(STEPS) $(if $(JSON),--json '$(JSON)')

check-ranks: install
	$(BIN)/python -m pytest -m slow

# Each trains a released model with adapters on a processor, and exports it.
check-canary check-turbo: check-%: install
	$(BIN)/python -m benchmarks.large_models $* runs/$@ $(FLAGS)

# In namespaces of its own, SLURM has no network but loopback, and no daemon can outlive the check.
check-slurm: install
	OMP_NUM_THREADS=1 unshare $$(test $$(id -u) = 0 || echo --map-current-user --keep-caps) \
		--net --pid --fork --mount-proc --kill-child $(BIN)/python -m pytest -v tests/check_slurm.py $(FLAGS)

check-install: install
	$(BIN)/python tests/check_install.py

# NeMo pins another Lightning, so it has an environment of its own. That sees the packages of the main one
# behind its own, so both run on the same torch.
$(NEMO_VENV)/.installed: | install
	test -x $(NEMO_VENV)/bin/python || $(BIN)/python -m venv $(NEMO_VENV)
	$(BIN)/python $(SITE_PACKAGES) > "$$($(NEMO_VENV)/bin/python $(SITE_PACKAGES))/main.pth"
	$(NEMO_VENV)/bin/python -m pip install --quiet --no-warn-conflicts 'nemo_toolkit[asr]==3.0.0'
	touch $@

check-nemo: install $(NEMO_VENV)/.installed
	$(BIN)/python tests/check_nemo.py $(NEMO_VENV)/bin/python

settings-doc: install
	$(BIN)/python scripts/make_settings_doc.py

demo-corpus: install
	$(BIN)/python -m pip install piper-tts
	$(BIN)/python examples/demo/make_corpus.py

# It needs the espeak-ng program too.
replay-corpus: install
	$(BIN)/python -m pip install piper-tts
	$(BIN)/python scripts/replay/make_replay.py

include $(dir $(lastword $(MAKEFILE_LIST)))make/viewer.mk
