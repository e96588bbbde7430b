# `make test STACK=upstream` uses OpenMMLab's last releases in place of the maintained fork.
# `make env STACK=cuda` builds the maintained one for NVIDIA cards.
STACK ?= current
ENV := .envs/$(STACK)
RUN := PATH="$(CURDIR)/$(ENV)/bin:$$PATH" PYTHONNOUSERSITE=1

.PHONY: env demo test lint

env: $(ENV)/.installed

demo: env
	$(RUN) mmgvt demo

test: env
	$(RUN) OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= python -m pytest -q --durations 5 --dist worksteal --numprocesses auto --maxprocesses 4 $(TESTS)

lint: env
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) clang-format --dry-run --Werror mmgvt/ops/cpu/csrc/*

$(ENV)/.built: envs/$(STACK).yml envs/$(STACK).txt
	bash envs/build.sh $(STACK)
	touch $@

$(ENV)/.installed: $(ENV)/.built pyproject.toml setup.py $(wildcard mmgvt/ops/cpu/csrc/*)
	$(RUN) python -m pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@
