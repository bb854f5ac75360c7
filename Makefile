# Another torch: make install TORCH='torch==2.11.*'. Other compilers: CC=gcc-14 CXX=g++-14.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

STAMP := $(VENV)/.installed-$(shell printf %s '$(TORCH) $(CC) $(CXX)' | cksum | cut -d ' ' -f 1)
# The build, and the two modules that it copies into Horovod.
HOROVOD_BUILD := $(wildcard hvdlm/horovod_build/*.py) hvdlm/cluster/horovod_privacy.py hvdlm/cluster/routes.py
DEMO := runs/make-demo
OUT ?= runs/bench

.PHONY: install demo test test-all test-cluster lint bench bench-sync soak check-gpu

install: $(STAMP)

$(STAMP): Makefile setup.cfg constraints.txt $(HOROVOD_BUILD)
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --constraint constraints.txt '$(TORCH)' --editable '.[dev]'
	$(VENV)/bin/pip install --quiet --no-deps espnet==202511  # tests drive its beam search, which needs only torch
	# Tests compile GPU kernels. Beside a CPU torch, Triton gets a folder of its own, so that torch does not load it.
	$(VENV)/bin/python -c 'import triton' 2>/dev/null || \
		$(VENV)/bin/pip install --quiet --no-deps --upgrade --target $(VENV)/triton triton==3.7.1
	$(VENV)/bin/hvdlm-install-horovod
	rm -f $(VENV)/.installed-*
	touch $@

demo: install
	rm -rf $(DEMO)
	python -m hvdlm.cli.builtin_text $(DEMO)
	hvdlm-dump $(DEMO)/train.txt $(DEMO)/train.h5 --vocab-size 1000
	hvdlm-dump $(DEMO)/dev.txt $(DEMO)/dev.h5 --tokenizer $(DEMO)/train.h5
	horovodrun -np 2 python -m hvdlm.train configs/small.yaml train.epochs=2 \
		data.train=$(DEMO)/train.h5 data.dev=$(DEMO)/dev.h5 run_dir=$(DEMO)/run
	hvdlm-ppl $(DEMO)/run $(DEMO)/dev.txt

test: install
	pytest -q -n 2 -m 'not slow and not root and not cuda'

# The slow tests too, and those for a GPU if there is one.
test-all: test
	pytest -q -n 2 -m 'slow and not root and not cuda'
	if python -c 'import torch; exit(not torch.cuda.is_available())'; then pytest -q --gpu; fi

# Needs root, and Debian's iproute2, slurmctld, slurmd, slurm-client and munge.
test-cluster: install
	pytest -q -m root

lint: install
	ruff check .
	ruff format --check .
	mypy
	lint-imports
	shellcheck .ci/run tools/*.sh tools/slurm/*

# make bench TRAIN=train.txt DEV=dev.txt [NBEST=dev.nbest.tsv] [LMPLZ=kenlm/build/bin/lmplz]
$(OUT)/dev.h5: | install
	@test -n '$(TRAIN)' -a -n '$(DEV)' || { echo 'set TRAIN and DEV; see docs/benchmarks.md'; exit 2; }
	hvdlm-dump '$(TRAIN)' $(OUT)/train.h5 $(if $(TOKENIZER),--tokenizer '$(TOKENIZER)') --force
	hvdlm-dump '$(DEV)' $@ --tokenizer $(OUT)/train.h5

bench: $(OUT)/dev.h5
	python -m tools.bench.speed $(OUT)/train.h5
	python -m tools.bench.waiting $(OUT)/train.h5 $(OUT)/dev.h5
	python -m tools.bench.sharding $(OUT)/train.h5
	python -m tools.bench.adapting $(OUT)/train.h5
	python -m tools.bench.saving
	hvdlm-export $(OUT)/train.h5 $(OUT)/pieces.model --format tokenizer --force
	python -m tools.bench.dump '$(TRAIN)' $(OUT)/pieces.model
	hvdlm-train data.train=$(OUT)/train.h5 train.budget_minutes=10 run_dir=$(OUT)/small
	hvdlm-mix $(OUT)/small $(OUT)/train.h5 --dev $(OUT)/dev.h5 --output $(OUT)/mixed --force
	python -m tools.bench.mixing $(OUT)/train.h5 $(OUT)/dev.h5 --mixture $(OUT)/mixed $(if $(LMPLZ),--lmplz '$(LMPLZ)')
ifdef NBEST
	python -m tools.bench.scoring $(OUT)/small '$(NBEST)'
	python -m tools.bench.commands $(OUT)/small '$(TRAIN)' '$(NBEST)'
endif

# Needs root, for a host for each rank.
bench-sync: $(OUT)/dev.h5
	python -m tools.bench.sync $(OUT)/train.h5 $(OUT)/dev.h5 $(OUT)/sync.jsonl --plot $(OUT)/sync.png

# Needs root, for the hosts of the elastic jobs.
soak: install
	python -m tests.combinations 300
	python -m tools.soak --faults 45 --modes 5 --epochs 2
	python -m tools.soak_elastic horovod --faults 126
	python -m tools.soak_elastic torchrun --faults 29

check-gpu: install
	python -m tools.check_gpu
