"""Flags made from dataclass fields, so that each option's type, default and help are written once."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, NoReturn, get_args

from finetune.errors import InputError, suggest_match
from finetune.utils.options import declare_option

if TYPE_CHECKING:
    from finetune.agents.remote import RemoteDecider
    from finetune.inference.decider import Decider


@dataclass
class CheckpointOptions:
    model_path: str = declare_option("", "a checkpoint directory, an ONNX export or a Hub id")
    base_model: str | None = declare_option(None, "the base model's directory, if it has moved")
    device: str = declare_option("auto", "auto, cpu, cuda or cuda:N")

    def require_model_path(self) -> str:
        if not self.model_path:
            raise InputError("--model_path is missing. Pass a checkpoint directory.")
        return self.model_path


@dataclass
class DeciderOptions(CheckpointOptions):
    quantize_bits: str = declare_option(
        "auto", "auto selects the fastest precision that passed the margin check", "auto", "none", "4", "8"
    )
    quantize_prefill_only: bool | None = declare_option(
        None, "True keeps the decision token unquantized; False quantizes all but the head, to save memory"
    )
    cache_mb: float = declare_option(512, "the size of the prefix cache; 0 disables it")
    compile: bool | None = declare_option(
        None, "True compiles now; False never; by default in the background once busy"
    )
    truncate: bool | None = declare_option(
        None, "cut the middle out of a prompt that is too long; by default as in training"
    )
    min_confidence: float | None = declare_option(None, "abstain if the predicted label's probability is below this")
    instruction_aliases: list[str] | None = declare_option(
        None, "other wordings of the trained instruction; TRAINED=WORDING if there are several instructions"
    )

    def load_decider(self, model_path: str | None = None) -> Decider:
        from finetune.inference.decider import Decider

        settings = {field.name: getattr(self, field.name) for field in fields(DeciderOptions)}
        settings["model_path"] = model_path or self.require_model_path()
        return Decider.from_pretrained(**settings)

    def load_or_connect(self) -> Decider | RemoteDecider:
        from finetune.agents.remote import RemoteDecider

        return RemoteDecider(self.model_path) if "://" in self.model_path else self.load_decider()


@dataclass
class RuleOptions:
    tools: str | None = declare_option(None, "a JSON or JSONL file of tools; calls must match their schemas")
    allowed_tools: list[str] | None = declare_option(None, "by default all of them")
    allowed_folders: list[str] | None = declare_option(
        None, "path arguments must stay under these; by default not checked"
    )
    path_arguments: list[str] | None = declare_option(None, "names of further arguments that hold paths")
    max_depth: int = declare_option(3, "the longest chain of calls that use each other's results")

    def build_rules(self, working_folder: str | None = None) -> dict[str, Any]:
        """Arguments for a `Validator` or a `Gate`."""
        rules = {field.name: getattr(self, field.name) for field in fields(RuleOptions)}
        if self.tools is not None:
            from finetune.data.tool_files import load_tools  # a hook starts sooner without the readers of files

            rules["tools"] = load_tools(self.tools)
        return rules | {"path_arguments": self.path_arguments or (), "working_folder": working_folder}


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None, options: Any) -> None:
        super().__init__(f"finetune {command}", description=description, allow_abbrev=False)
        for field in fields(options):
            if "help" in field.metadata:
                self._add_field(field)

    def _add_field(self, field: Any) -> None:
        field_types = get_args(field.type) or (field.type,)
        default_text = "" if field.default in (None, "") else f" (default: {field.default})"
        settings: dict[str, Any] = {"help": field.metadata["help"] + default_text, "default": argparse.SUPPRESS}
        if bool in field_types:
            settings |= {"type": parse_boolean, "nargs": "?", "const": True, "metavar": "True|False"}
        elif list[str] in field_types:
            settings |= {"nargs": "+", "action": "extend"}
        elif field.metadata["choices"]:
            settings |= {"type": str.lower, "choices": field.metadata["choices"]}
        else:
            settings |= {"type": field_types[0]}
        self.add_argument(f"--{field.name}", **settings)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")

    @property
    def flags(self) -> list[str]:
        return list(self._option_string_actions)

    def parse_known_options(self, argv: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
        """Return the values of the flags that were passed, and the arguments that this parser does not know."""
        words: list[str] = []
        for index, word in enumerate(argv):
            if word == "--":
                words += argv[index:]
                break
            flag, equals, value = word.partition("=")
            if flag.startswith("--") and " " not in flag:
                flag = "--" + flag[2:].replace("-", "_")
                action = self._option_string_actions.get(flag)
                following = "".join(argv[index + 1 : index + 2]).lower()
                if action and action.type is parse_boolean and not equals and following not in _BOOLEANS:
                    equals, value = "=", "True"  # so that a bare --json does not swallow the text after it
            words.append(flag + equals + value)
        values, rest = self.parse_known_args(words)
        return vars(values), rest

    def parse_options[Options](self, argv: Sequence[str], options: type[Options]) -> Options:
        values, rest = self.parse_known_options(argv)
        if rest:
            raise create_unknown_option_error(rest[0], self.flags)
        return options(**values)


_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def parse_boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise argparse.ArgumentTypeError(f"{text!r} is neither True nor False")
    return _BOOLEANS[text.lower()]


def create_unknown_option_error(word: str, flags: Sequence[str]) -> InputError:
    if not word.startswith("-"):
        return InputError(f"{word!r} belongs to no option. Put a text of several words in quotes.")
    flag = word.partition("=")[0]
    return InputError(f"there is no option {flag}.{suggest_match(flag, flags)}")
