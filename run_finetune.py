"""`python run_finetune.py ...` is `finetune train ...`."""

import sys

from finetune.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main(["train", *sys.argv[1:]]))
