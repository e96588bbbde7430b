# `make test STACK=upstream` uses OpenMMLab's last releases in place of the maintained fork.
STACK ?= current
ifeq ($(STACK),cuda)
$(error The default stack now runs on GPUs too. Leave out STACK=cuda, use .envs/current, and delete .envs/cuda)
else ifeq ($(filter $(STACK),current upstream),)
$(error STACK must be current or upstream, not '$(STACK)')
endif
ENV := .envs/$(STACK)
RUN := PATH="$(CURDIR)/$(ENV)/bin:$$PATH" PYTHONNOUSERSITE=1

PYTEST := $(RUN) OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= python -m pytest -q --durations 5 \
	--dist worksteal --numprocesses auto --maxprocesses 4

.PHONY: env demo test test-all lint bundle

env: $(ENV)/.installed

demo: env
	$(RUN) mmgvt demo

test: env
	$(PYTEST) -m 'not slow' $(TESTS)

test-all: env
	$(PYTEST) $(TESTS)

lint: env
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports --no-cache
	$(RUN) clang-format --dry-run --Werror mmgvt/ops/cpu/csrc/*

# Wheels and one command for a GPU machine that has no network, in dist/bundle.
bundle: env
	$(RUN) python benchmarks/bundle/build.py

.envs/current/.stack: requirements.txt requirements-dev.txt envs/opencv-python/pyproject.toml \
		mmcv_stand_in/pyproject.toml mmcv_stand_in/mmcv/_ext.py
	bash envs/current.sh
	touch $@

.envs/upstream/.stack: envs/upstream.yml envs/upstream.txt
	bash envs/upstream.sh
	touch $@

$(ENV)/.installed: $(ENV)/.stack pyproject.toml setup.py $(wildcard mmgvt/ops/cpu/csrc/*)
	$(RUN) python -m pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@
