# Each target sets up what it needs in .venv. Only Python 3.11 or later, Rust and make are assumed.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
FUZZ_SECONDS ?= 600

export VIRTUAL_ENV := $(abspath $(VENV))
export PYO3_PYTHON := $(BIN)/python

.PHONY: demo quick test test-oldest lint format bench gpu models build wheel fuzz valgrind

demo: $(VENV)/.demo build
	$(BIN)/python examples/demo.py

# `make quick T=collate` runs one folder of tests.
quick: $(VENV)/.test build
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadfile -m "not slow" \
		$(if $(T),tests/$(T:tests/%=%),--ignore tests/frameworks --ignore tests/hf --ignore tests/text)

test: lint build
	cargo test --locked --package padwise-core --package padwise-text
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# `padwise.hf` needs a later transformers than the rest, so it has an environment of its own.
test-oldest:
	$(MAKE) VENV=.venv-oldest .venv-oldest/.oldest build
	.venv-oldest/bin/pytest --numprocesses 2 --dist loadfile \
		--ignore tests/frameworks --ignore tests/hf --ignore tests/text --ignore tests/test_ray.py \
		--ignore tests/test_help.py \
		-k "not (hugging-face or skipping-padding.md or tokenizing.md or recipes.md or README or demo)"
	$(MAKE) VENV=.venv-oldest-hf .venv-oldest-hf/.oldest-hf build
	.venv-oldest-hf/bin/pytest --numprocesses 2 --dist loadfile tests/hf tests/text

lint: $(VENV)/.test
	cargo fmt --all --check
	rustfmt --check --edition 2024 rust/fuzz/fuzz_targets/*.rs
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy --locked --manifest-path rust/fuzz/Cargo.toml --target-dir target -- -D warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	PYTHONPATH=python $(BIN)/lint-imports --no-cache

format: $(VENV)/.test
	cargo fmt --all
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

# `make bench ONLY="collating packing"` runs some of them.
bench: $(VENV)/.test build
	$(BIN)/python benches/run.py $(ONLY)

# These use CUDA where there is a GPU.
gpu: $(VENV)/.test build
	$(BIN)/pytest tests/hf/test_skipping_*.py tests/hf/test_packed_models.py tests/hf/test_compare.py \
		tests/loader/test_devices.py
	$(BIN)/python benches/run.py sharing skipping trainers

models: $(VENV)/.test build
	$(BIN)/python tests/hf/every_causal_model.py

build: $(VENV)/.base
	PATH="$(BIN):$$PATH" $(BIN)/maturin develop --release --locked --uv --quiet

# Linking with zig makes a Linux wheel run on older systems than the one that built it.
wheel: $(VENV)/.base
	$(INSTALL) ziglang
	PATH="$(BIN):$$PATH" $(BIN)/maturin build --release --locked --sdist --out dist \
		$(if $(filter Linux,$(shell uname)),--zig --compatibility manylinux_2_28)

fuzz:
	cargo fuzz --version || cargo install --locked cargo-fuzz
	cargo fuzz run --fuzz-dir rust/fuzz --sanitizer none --codegen-units 16 plan_and_fill -- \
		-max_total_time=$(FUZZ_SECONDS) -max_len=1024

valgrind: build
	$(BIN)/python tests/under_valgrind.py

$(VENV)/.base: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(INSTALL) maturin --requirements pyproject.toml
	touch $@

$(VENV)/.demo $(VENV)/.test $(VENV)/.oldest $(VENV)/.oldest-hf: $(VENV)/.base
	$(INSTALL) --group $(subst .,,$(@F))
	touch $@
