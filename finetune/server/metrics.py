"""Prometheus metrics. Label values are routes and the names of models, questions and labels, never a client's text."""

from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from finetune.inference.decider import Decider
from finetune.schema.decision import Answer, Decision
from finetune.server.batcher import Batcher
from finetune.server.teacher_metrics import collect_teacher_metrics
from finetune.teacher.cascade import Cascade

_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Metrics:
    """The server's registry. It is also the collector of the prefix caches' and the teacher's metrics."""

    def __init__(
        self, deciders: Mapping[str, Decider], batcher: Batcher, cascades: Mapping[str, Cascade] | None = None
    ) -> None:
        self.registry = CollectorRegistry()
        self._deciders = deciders
        self._cascades = cascades or {}
        options: dict[str, Any] = {"namespace": "finetune", "registry": self.registry}
        self.latency = Histogram(
            "request_latency_seconds",
            "Time until the response starts",
            ["route", "status"],
            buckets=_LATENCY_BUCKETS,
            **options,
        )
        self._decisions = Counter("decisions", "Decisions by their single label, if any", ["model", "label"], **options)
        self._answers = Counter(
            "answers", "Labels of decisions that have no single label", ["model", "question", "label"], **options
        )
        self._abstentions = Counter("abstentions", "Answers that abstained", ["model", "question"], **options)
        self._out_of_scope = Counter("out_of_scope", "Decisions on out-of-scope input", ["model"], **options)
        self._fallbacks = Counter("fallbacks", "Decisions that a guarantee overrode", ["model"], **options)
        self._reruns = Counter("reruns", "Decisions recomputed at full precision", ["model"], **options)
        queue_depth = Gauge("queue_depth", "Queued requests and active reply streams", **options)
        queue_depth.set_function(lambda: batcher.queue_depth)
        for model_name, decider in deciders.items():  # `rate()` needs a series that starts at 0
            for counter in (self._out_of_scope, self._fallbacks, self._reruns):
                counter.labels(model_name)
            for question_name in decider.protocol.questions:
                self._abstentions.labels(model_name, question_name)
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def record_decision(self, model_name: str, decision: Decision) -> None:
        self._decisions.labels(model_name, decision.label if decision.has_single_answer else "").inc()
        for question_name, answer in decision.answers.items():
            if answer.abstained:
                self._abstentions.labels(model_name, question_name).inc()
            if not decision.has_single_answer:
                for label in [answer.label] if answer.labels is None else answer.labels:
                    self._answers.labels(model_name, question_name, label).inc()
        if any(map(_is_overridden, decision.answers.values())):
            self._fallbacks.labels(model_name).inc()
        if decision.out_of_scope:
            self._out_of_scope.labels(model_name).inc()
        if decision.rerun:
            self._reruns.labels(model_name).inc()

    def collect(self) -> Iterator[Metric]:
        hits = CounterMetricFamily("finetune_cache_hits", "Blocks found in the prefix cache", labels=["model"])
        misses = CounterMetricFamily("finetune_cache_misses", "Blocks computed", labels=["model"])
        size = GaugeMetricFamily("finetune_cache_bytes", "Bytes of the cache's budget in use", labels=["model"])
        fragmentation = GaugeMetricFamily(
            "finetune_cache_fragmentation", "Fraction of those bytes unused in partial blocks", labels=["model"]
        )
        for model_name, decider in self._deciders.items():
            cache = decider.engine.prefix_cache
            hits.add_metric([model_name], 0 if cache is None else cache.hits)
            misses.add_metric([model_name], 0 if cache is None else cache.misses)
            size.add_metric([model_name], 0 if cache is None else cache.bytes)
            fragmentation.add_metric([model_name], 0 if cache is None else cache.fragmentation)
        yield from (hits, misses, size, fragmentation)
        yield from collect_teacher_metrics(self._cascades)


def _is_overridden(answer: Answer) -> bool:
    if answer.abstained:
        return False
    if answer.labels is None:
        return answer.label != answer.predicted
    return set(answer.labels) != {label for label, probability in answer.probabilities.items() if probability > 0.5}
