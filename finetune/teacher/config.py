"""The options that select a teacher."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING

from finetune.errors import InputError
from finetune.schema.protocol import Protocol
from finetune.schema.protocol_file import load_protocol
from finetune.utils.options import declare_option

if TYPE_CHECKING:
    from finetune.inference.decider import Decider
    from finetune.teacher.base import Teacher
    from finetune.teacher.cascade import Cascade

TEACHER_APIS = ("openai", "systemone")
MAX_CONCURRENCY = 512
CASCADE_TIMEOUT = 20.0
CASCADE_CONCURRENCY = 64
DEFAULT_SAMPLE_RATE = 0.05
_INTERACTIVE_RETRY_DELAY = 2.0


@dataclass
class TeacherConfig:
    teacher: str = declare_option("", "the teacher's base URL; its API key is read from CHAT_API_KEY")
    teacher_model: str = declare_option("", "the model to request from the teacher")
    teacher_api: str = declare_option("openai", "the API that the teacher serves", *TEACHER_APIS)
    teacher_timeout: float = declare_option(120.0, "seconds to wait for the teacher's response")
    teacher_concurrency: int = declare_option(8, "the maximum number of concurrent requests to the teacher")

    def create_teacher(self, protocol: Protocol, *, is_interactive: bool = False) -> Teacher:
        """Return a client for the teacher. No request is sent yet.

        Args:
            protocol: The questions to ask.
            is_interactive: True if a caller waits for each answer, so that a request is retried at most once.

        Raises:
            InputError: If an option is invalid.
        """
        from finetune.agents.api_client import DEFAULT_MAX_RETRIES, MAX_RETRY_DELAY, ApiClient
        from finetune.agents.chat import ChatModel
        from finetune.teacher.chat_teacher import ChatTeacher
        from finetune.teacher.system_one_teacher import SystemOneTeacher, parse_system_one_url

        self.validate_teacher_options()
        max_retries = 1 if is_interactive else DEFAULT_MAX_RETRIES
        max_delay = _INTERACTIVE_RETRY_DELAY if is_interactive else MAX_RETRY_DELAY
        timeout = self.teacher_timeout
        if self.teacher_api == "systemone":
            client = ApiClient(parse_system_one_url(self.teacher), None, timeout, max_retries, max_delay)
            return SystemOneTeacher(protocol, client, self.teacher_model)
        model = ChatModel(
            self.teacher, self.teacher_model, timeout=timeout, max_retries=max_retries, max_retry_delay=max_delay
        )
        return ChatTeacher(protocol, model)

    def validate_teacher_options(self) -> None:
        """Raise `InputError` if `teacher` is unset, or another option is out of range."""
        from finetune.agents.api_client import parse_api_url

        if not self.teacher:
            raise InputError("no teacher was specified. Pass --teacher URL.")
        parse_api_url(self.teacher)
        if self.teacher_api not in TEACHER_APIS:
            raise InputError(f"teacher_api must be one of {', '.join(TEACHER_APIS)}, got {self.teacher_api!r}.")
        if not 0 < self.teacher_timeout <= 86_400:
            raise InputError(f"teacher_timeout must be above 0 and at most 86,400 seconds, got {self.teacher_timeout}.")
        if not 1 <= self.teacher_concurrency <= MAX_CONCURRENCY:
            raise InputError(
                f"teacher_concurrency must be from 1 to {MAX_CONCURRENCY}, got {self.teacher_concurrency}."
            )


@dataclass
class CascadeConfig(TeacherConfig):
    teacher_timeout: float = declare_option(CASCADE_TIMEOUT, "seconds to wait for the teacher before abstaining")
    teacher_concurrency: int = declare_option(CASCADE_CONCURRENCY, "the maximum number of concurrent teacher requests")
    protocol: str | None = declare_option(None, "the questions to ask the teacher; by default the checkpoint's")
    log_file: str | None = declare_option(None, "append each teacher answer to this JSONL file, as a training row")
    teacher_sample_rate: float = declare_option(
        DEFAULT_SAMPLE_RATE, "the fraction of requests sent to the teacher at random, to measure agreement"
    )
    min_agreement: float | None = declare_option(
        None, "forward everything if agreement falls below this; by default the checkpoint's min_precision"
    )

    def validate_teacher_options(self) -> None:
        """Also check that `log_file` is writable and has no other content."""
        from finetune.teacher.records import iterate_records

        super().validate_teacher_options()
        if not 0 <= self.teacher_sample_rate <= 1:
            raise InputError(f"teacher_sample_rate must be from 0 to 1, got {self.teacher_sample_rate}.")
        if self.min_agreement is not None and not 0 < self.min_agreement < 1:
            raise InputError(f"min_agreement must be above 0 and below 1, got {self.min_agreement}.")
        if self.log_file is not None:
            for _ in iterate_records(Path(self.log_file), "teacher"):
                pass

    def load_teacher_protocol(self, has_checkpoint: bool) -> Protocol | None:
        """Validate the flags before any model is loaded, and return the protocol that they name, if any.

        Raises:
            InputError: If a flag is invalid, or is passed without `--teacher`.
        """
        if not self.teacher:
            for option in fields(CascadeConfig):
                if getattr(self, option.name) != option.default:
                    raise InputError(f"--{option.name} has no effect without a teacher. Pass --teacher URL.")
            return None
        if not self.protocol and not has_checkpoint:
            raise InputError("--teacher needs the questions to ask. Pass --model_path or --protocol.")
        protocol = load_protocol(self.protocol) if self.protocol else None
        self.validate_teacher_options()
        return protocol

    def create_cascade(self, decider: Decider | None, protocol: Protocol | None) -> Cascade:
        from finetune.teacher.cascade import Cascade

        arguments = {option.name: getattr(self, option.name) for option in fields(CascadeConfig)}
        arguments["protocol"] = protocol
        return Cascade(decider, **arguments)
