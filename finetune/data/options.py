"""The options that locate labelled data and select its columns."""

from collections.abc import Sequence
from dataclasses import dataclass

from finetune.data.columns import Columns
from finetune.data.readers import DataSource
from finetune.errors import InputError
from finetune.utils.options import declare_option


@dataclass
class DataConfig:
    dataset_path: DataSource = declare_option(
        "", "data files, a directory of classes, or a Hub data set as owner/name[:split]"
    )
    text_column: list[str] | str | None = declare_option(
        None, "the input columns, each a name, a dotted path or an index from 0"
    )
    label_column: list[str] | str | None = declare_option(None, "the label column, or one column for each question")
    reply_column: str | None = declare_option(None, "the column of replies to train on")
    group_column: str | None = declare_option(None, "rows with the same value here stay in one split and count as one")

    def __post_init__(self) -> None:
        paths = self.dataset_path
        if isinstance(paths, list) and len(paths) == 1 and isinstance(paths[0], str):  # the flag always gives a list
            self.dataset_path = paths[0]

    @property
    def has_data(self) -> bool:
        """False if `dataset_path` is unset. An empty table counts as data, so that reading it reports an error."""
        is_empty_path = isinstance(self.dataset_path, str) and not self.dataset_path
        return self.dataset_path is not None and not is_empty_path

    def require_data(self) -> None:
        """Raise `InputError` if `dataset_path` is unset."""
        if not self.has_data:
            raise InputError("no data was given. Pass --dataset_path FILE.")

    @property
    def columns(self) -> Columns:
        return Columns(
            text=_list_names(self.text_column),
            label=_list_names(self.label_column),
            group=self.group_column,
            reply=self.reply_column,
        )


@dataclass
class CheckConfig(DataConfig):
    protocol: str | None = declare_option(None, "a protocol file, or confirm, triage, route or supervise")
    decision_token: list[str] | None = declare_option(None, "the labels; without this or --protocol, those in the data")


def _list_names(names: Sequence[str | int] | str | int | None) -> tuple[str, ...]:
    if names is None or names == "":
        return ()
    return (str(names),) if isinstance(names, str | int) else tuple(map(str, names))
