PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test install

demo: .venv/.installed
	$(BIN)/python run_finetune.py --dataset_path data/support.jsonl --protocol confirm \
		--output_dir out/demo --overwrite_output_dir True
	$(BIN)/finetune decide --model_path out/demo --reply True --input_file data/new_requests.txt

test: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

install: .venv/.installed

# With no NVIDIA driver, Linux gets torch's CPU build and is spared several GB of CUDA. Where PyTorch's index cannot be
# reached, it gets the usual build, which runs on a CPU too.
.venv/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	if [ "$$(uname)" = Linux ] && ! command -v nvidia-smi >/dev/null; then \
		$(BIN)/pip install --quiet --retries 1 "torch>=2.16,<3" --index-url https://download.pytorch.org/whl/cpu || \
		echo "Found no CPU build of torch, so installing the usual one."; \
	fi
	$(BIN)/pip install --quiet --editable ".[test]"
	touch $@
