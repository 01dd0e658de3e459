"""Train, evaluate or export an embedding model, and index or search passages with it."""

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from finetune.cli.options import Parser
from finetune.errors import InputError, format_single_line, suggest_match
from finetune.retrieval.config import EmbedConfig
from finetune.retrieval.data import Corpus, Query, read_corpus, read_queries
from finetune.utils.options import declare_option

if TYPE_CHECKING:
    from finetune.retrieval.embedder import Embedder

logger = logging.getLogger(__name__)


@dataclass
class ModelOptions:
    model_path: str = declare_option("", "a sentence-transformers directory or Hub id, or an ONNX export")
    quantize_bits: str = declare_option(
        "auto", "auto selects int8 where it is faster and preserves the vectors", "auto", "none", "8"
    )
    device: str = declare_option("auto", "auto, cpu, cuda or cuda:N")
    compile: bool | None = declare_option(
        None, "True compiles now, False never; by default in the background under sustained load"
    )
    arena_mb: int = declare_option(1024, "working memory limit of an ONNX export, in MB")

    @property
    def embedder_options(self) -> dict[str, Any]:
        return {
            "quantize_bits": self.quantize_bits,
            "device": self.device,
            "compile": self.compile,
            "arena_mb": self.arena_mb,
        }

    def load_embedder(self) -> Embedder:
        from finetune.retrieval.embedder import Embedder

        return Embedder.from_pretrained(self.model_path, **self.embedder_options)


@dataclass
class DataOptions:
    dataset_path: str = declare_option("", "queries and their passages")
    corpus_path: str | None = declare_option(None, "rows with `id` and `text`")


@dataclass
class EvaluateOptions(DataOptions, ModelOptions):
    json: bool = declare_option(False, "print the metrics as JSON")


@dataclass
class IndexOptions(ModelOptions):
    corpus_path: str = declare_option("", "rows with `id` and `text`, or one passage per line")
    output_dir: str = declare_option("", "the directory for the index")


@dataclass
class SearchOptions(ModelOptions):
    query: str = ""
    index_path: str = declare_option("", "the index directory, which records its model")
    output_dir: str = declare_option("", "same as --index_path")
    top_k: int = declare_option(5, "number of passages to return")
    json: bool = declare_option(False, "print one line of JSON per passage")


@dataclass
class ExportOptions(DataOptions):
    model_path: str = declare_option("", "a sentence-transformers directory or Hub id")
    output_dir: str = declare_option("", "a new or empty directory")
    quantize_bits: str = declare_option(
        "none", "an int8 export is saved only if it preserves the ranking metrics on --dataset_path", "none", "8"
    )


def _require_options(options: Any, *names: str) -> None:
    if missing_flags := [f"--{name}" for name in names if not getattr(options, name)]:
        raise InputError(f"{' and '.join(missing_flags)} must be given. See --help.")


def _read_data(options: DataOptions | EmbedConfig, split: str) -> tuple[list[Query], Corpus]:
    _require_options(options, "dataset_path")
    corpus = read_corpus(options.corpus_path) if options.corpus_path else {}
    return read_queries(options.dataset_path, corpus, split), corpus


def _format_metrics(metrics: dict[str, float]) -> str:
    return "recall at 1 {recall_at_1:.3f}, recall at 5 {recall_at_5:.3f}, MRR {mrr:.3f}".format(**metrics)


def _run_train(config: EmbedConfig) -> None:
    queries, corpus = _read_data(config, "train")
    from finetune.retrieval.training import train_embedder

    history = train_embedder(config, queries, corpus)
    for epoch, metrics in enumerate(history):
        print(f"Held-out queries, epoch {epoch}: {_format_metrics(metrics)}")
    if not history:
        logger.warning("No queries were held out, so the training was not validated. Run `embed evaluate`.")
    elif max(metrics["mrr"] for metrics in history[1:]) < history[0]["mrr"]:
        logger.warning("No epoch improved the held-out MRR, so the initial weights were saved.")
    print(f"Saved to {config.output_dir}")


def _run_evaluate(options: EvaluateOptions) -> None:
    _require_options(options, "model_path")
    queries, corpus = _read_data(options, "test")
    from finetune.retrieval.index import Index

    metrics = Index.build(options.load_embedder(), corpus).evaluate(queries)
    if options.json:
        print(json.dumps(metrics))
    else:
        print(f"{len(queries)} queries in {len(corpus)} passages: {_format_metrics(metrics)}")


def _run_index(options: IndexOptions) -> None:
    _require_options(options, "model_path", "corpus_path", "output_dir")
    corpus = read_corpus(options.corpus_path)
    from finetune.retrieval.index import Index, check_destination

    check_destination(Path(options.output_dir))
    Index.build(options.load_embedder(), corpus).save(options.output_dir)
    print(f"Indexed {len(corpus)} passages in {options.output_dir}")


def _run_search(options: SearchOptions) -> None:
    options.index_path = options.index_path or options.output_dir
    _require_options(options, "index_path")
    from finetune.retrieval.index import Index

    index = Index.load(options.index_path, options.model_path, **options.embedder_options)
    for passage in index.search(options.query, options.top_k):
        if options.json:
            print(json.dumps(passage.to_dict(), ensure_ascii=False))
        else:
            print(format_single_line(f"{passage.score:.3f}  {passage.id}  {passage.text}"))


def _run_export(options: ExportOptions) -> None:
    _require_options(options, "model_path", "output_dir")
    int8_data = _read_data(options, "test") if options.quantize_bits == "8" else None
    from finetune.retrieval.export import export_embedder

    export_embedder(options.model_path, options.output_dir, int8_data)
    print(f"Saved to {options.output_dir}")


class _Action(NamedTuple):
    options_type: type
    handler: Callable[[Any], None]
    summary: str


_ACTIONS = {
    "train": _Action(EmbedConfig, _run_train, "Fine-tune a model on queries and their passages."),
    "evaluate": _Action(EvaluateOptions, _run_evaluate, "Measure recall and MRR on queries and their passages."),
    "index": _Action(IndexOptions, _run_index, "Embed a corpus and save it as an index."),
    "search": _Action(SearchOptions, _run_search, "Find the passages most similar to a query."),
    "export": _Action(ExportOptions, _run_export, "Export a model to ONNX."),
}


def run_command(argv: Sequence[str]) -> int:
    action_name, *arguments = argv or ["--help"]
    if action_name in ("-h", "--help"):
        print("usage: finetune embed ACTION [--help]\n")
        for name, action in _ACTIONS.items():
            print(f"  {name:<10}{action.summary}")
        return 0
    if action_name not in _ACTIONS:
        suggestion = suggest_match(action_name, _ACTIONS)
        raise InputError(f"there is no `embed {action_name}`. Use {', '.join(_ACTIONS)}.{suggestion}")
    action = _ACTIONS[action_name]
    parser = Parser(f"embed {action_name}", action.summary, action.options_type)
    if action_name == "search":
        parser.add_argument("query", metavar="QUERY")
    action.handler(parser.parse_options(arguments, action.options_type))
    return 0
