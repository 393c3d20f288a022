PYTHON ?= python3
BIN := .venv/bin
OUT ?= runs/demo-$(shell date +%Y%m%d-%H%M%S)

.PHONY: demo test lint docs hooks

demo: .venv/experiments.installed
	$(BIN)/tokenmixers atem compare --synthetic pan --mixers attention,pooling,mlp,cnn,identity --seeds 2 \
		--color yuv420 --quant-step 12 18 27 40 --patch 4 --dim 32 --depths 1 1 1 --context-frames 1 --ends guided \
		--steps 250 --learning-rate 0.02 --check-frames 2 --anchors x264 --no-sweeps --out "$(OUT)"

test: .venv/dev.installed
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/dev.installed
	$(BIN)/mkdocs build --strict

hooks: .venv/dev.installed
	$(BIN)/pre-commit install

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# The figures in the docs were measured with these versions. The package itself accepts a range.
.venv/%.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install torch==2.14.1 torchvision==0.29.1 --editable ".[$*]"
	touch $@
