"""Dispatch to a subcommand, and turn an `InputError` into a message and exit status 2."""

import errno
import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from finetune.errors import InputError, suggest_match

COMMANDS = {
    "train": "train a decision model",
    "check": "check a data set, with no model",
    "label": "label rows with a teacher model, or select rows to label by hand",
    "generate": "have a teacher model write examples for a protocol",
    "audit": "list the labels that are probably wrong",
    "decide": "decide on a text or a file of them",
    "evaluate": "score a checkpoint on labelled rows",
    "calibrate": "refit a checkpoint's probabilities, abstention and guarantees on new rows",
    "export": "write a checkpoint as ONNX or for stock transformers",
    "serve": "serve checkpoints over HTTP",
    "validate": "check tool calls against their schemas and your rules",
    "hook": "gate Claude Code's tool calls through a running server",
    "bench": "score an agent on simulated tasks, with and without a gate",
    "approve": "approve cheaper models for task types, from measured runs",
    "opencode": "install the delegation plugin for opencode",
    "steps": "turn recorded runs into training rows for a supervisor's screen",
    "embed": "train an embedding model, and index and search passages",
}


def main(argv: Sequence[str] | None = None) -> int:
    name, *rest = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help"):
        print("usage: finetune COMMAND [--help]\n\n" + "\n".join(f"  {k:<11}{v}" for k, v in COMMANDS.items()))
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    logger, handler = logging.getLogger("finetune"), logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    try:
        if name not in COMMANDS:
            raise InputError(f"there is no command {name!r}. Use {', '.join(COMMANDS)}.{suggest_match(name, COMMANDS)}")
        return int(import_module(f"finetune.cli.{name}").run_command(rest))
    except InputError as error:
        for line in str(error).split("\n"):
            logger.error(line)
        return 2
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        logger.error(f"{error}. Free some disk space. Earlier files are unchanged." if is_disk_full else error)
        return 2
    except KeyboardInterrupt:
        logger.error("interrupted." + (" Add --resume_from_checkpoint True to continue." if name == "train" else ""))
        return 130
    finally:
        logger.removeHandler(handler)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return (f"{record.levelname.lower()}: " if record.levelno > logging.INFO else "") + record.getMessage()
