"""Pickling a `Decider` as its checkpoint's bytes and its load options, for workers on other machines."""

from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from pickle import PicklingError
from typing import TYPE_CHECKING, Any

from finetune.checkpoint.format import WEIGHTS
from finetune.checkpoint.in_memory import FileStore, InMemoryCheckpoint, read_shareable_files

if TYPE_CHECKING:
    from finetune.inference.decider import Decider


def record_load_options[**Parameters](load: Callable[Parameters, Decider]) -> Callable[Parameters, Decider]:
    """Decorate `Decider.from_pretrained` so that the result keeps the keywords that it was loaded with."""

    @wraps(load)
    def load_and_record(*arguments: Parameters.args, **options: Parameters.kwargs) -> Decider:
        options.update({name: list(value) for name, value in options.items() if isinstance(value, Iterator)})
        decider = load(*arguments, **options)
        decider.load_options = {name: value for name, value in options.items() if name != "model_path"}
        return decider

    return load_and_record


def reduce_decider(decider: Decider) -> tuple[Any, ...]:
    """Implement `Decider.__reduce__`."""
    if decider.load_options is None:
        raise PicklingError("only a Decider from Decider.from_pretrained can be pickled.")
    return load_decider_from_memory, (type(decider), read_shareable_files(decider.checkpoint), decider.load_options)


def load_decider_from_memory(
    decider_type: type[Decider], files: Mapping[str, bytes], load_options: Mapping[str, Any]
) -> Decider:
    """Load the result of `read_shareable_files`. Stored pickles name this function, so keep its name and module."""
    store = FileStore(files)
    try:
        checkpoint = InMemoryCheckpoint.from_store(store)
        if WEIGHTS in files:
            checkpoint.hidden_size  # noqa: B018  cached now, so that inference extracts no file
        return decider_type.from_pretrained(checkpoint, **load_options)
    finally:
        store.remove_directory()  # now, because a worker that is killed runs no finalizer
