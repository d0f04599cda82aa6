PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: run quick test docs bench sweep

run: $(INSTALLED)
	$(BIN)/rfcli analyze resnet50

quick: $(INSTALLED)
	$(BIN)/pytest -q --quick

test: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/pytest -q

docs: $(INSTALLED)
	$(BIN)/python tests/rules_page.py > docs/rules.md
	$(BIN)/rfcli plot configs/detector_centered.yaml --kind taps --force -o docs/images/taps.png
	$(BIN)/rfcli plot resnet50 --kind field --force -o docs/images/field.png

# The peers are installed only here. Compiling first gives what a plain install has.
bench: $(INSTALLED)
	$(BIN)/pip install --quiet "torchlens[tabular]==2.36.1" torchscan==0.2.0 diffusers tract==0.23.9 cached_conv==2.5.0
	$(BIN)/python -m compileall -q rfcli
	$(BIN)/python bench/run.py; missed=$$?; $(BIN)/python bench/streams.py && exit $$missed

sweep: $(INSTALLED)
	$(BIN)/python bench/sweep.py transformers
	$(BIN)/python bench/sweep.py timm

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/python -m compileall -q rfcli
	touch $@
