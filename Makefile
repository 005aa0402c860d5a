# Everything installs into .venv/. See docs/commands.md for the tool itself.

# Any Python 3 will do here: it only installs uv, which finds or downloads the version in
# .python-version.
PYTHON ?= python3
PYTHON_VERSION := $(shell cat .python-version)
BIN := .venv/bin
UV := .uv/bin/uv
EMULATOR := gcc-xtensa-lx106 llvm-22 qemu-system-misc

.PHONY: demo test lint bench emulator browser

demo: .venv/.base emulator
	$(BIN)/mpc2c run swingup

test: .venv/.test emulator browser
	$(BIN)/pytest -n auto --dist worksteal

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/.bench emulator
	@set -e; for script in tests/benchmarks/bench_*.py; do \
		echo "== $$script"; PYTHONPATH=tests $(BIN)/python $$script; done

emulator:
	@.ci/system-packages "the LX6 emulator" $(EMULATOR)

browser:
	@command -v chromium >/dev/null || \
		.ci/system-packages "the report's tests" chromium

# From another directory, because pyenv refuses to start where .python-version is not installed.
$(UV):
	cd / && $(PYTHON) -m venv "$(CURDIR)/.uv"
	.uv/bin/pip install --quiet --disable-pip-version-check uv

# An environment that was made for another version of Python is replaced.
.venv/.python-$(PYTHON_VERSION): | $(UV)
	$(UV) venv --quiet --clear --seed --python $(PYTHON_VERSION) .venv
	@touch $@

.venv/.base: pyproject.toml .venv/.python-$(PYTHON_VERSION)
	$(UV) pip install --quiet --python .venv --editable .
	@touch $@

.venv/.test .venv/.bench: .venv/.%: pyproject.toml .venv/.python-$(PYTHON_VERSION)
	$(UV) pip install --quiet --python .venv --editable '.[$*]'
	@touch $@ .venv/.base
