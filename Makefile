PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test setup

demo: setup
	$(BIN)/slotwise run game24/demo
	$(BIN)/slotwise run sudoku/demo
	@echo
	@$(BIN)/slotwise report runs/demo/game24 runs/demo/sudoku
	@echo
	@echo 'Run `source $(BIN)/activate` first, to put slotwise on your PATH.'

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p slotwise
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
