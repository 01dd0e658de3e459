"""Prometheus metrics of the models that have a teacher."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from finetune.teacher.cascade import Cascade


def collect_teacher_metrics(cascades: Mapping[str, Cascade]) -> Iterator[Metric]:
    """Yield the current values. A rate with no samples yet has no series."""
    decisions = CounterMetricFamily("finetune_cascade_decisions", "Decisions returned", labels=["model", "source"])
    local_rate = GaugeMetricFamily("finetune_cascade_local_rate", "Fraction of those made locally", labels=["model"])
    agreement = GaugeMetricFamily(
        "finetune_teacher_agreement", "Agreement on the latest random samples", labels=["model", "question"]
    )
    forwarding_all = GaugeMetricFamily(
        "finetune_teacher_forwarding_all", "1 while every request goes to the teacher", labels=["model"]
    )
    failures = CounterMetricFamily("finetune_teacher_failures", "Requests with no valid answer", labels=["model"])
    tokens = CounterMetricFamily("finetune_teacher_tokens", "Tokens used", labels=["model", "direction"])
    for model_name, cascade in cascades.items():
        statistics = cascade.get_statistics()
        decisions.add_metric([model_name, "local"], statistics.local_count)
        decisions.add_metric([model_name, "teacher"], statistics.teacher_count)
        if statistics.local_rate is not None:
            local_rate.add_metric([model_name], statistics.local_rate)
        for question_name, rate in statistics.agreement.items():
            if rate is not None:
                agreement.add_metric([model_name, question_name], rate)
        forwarding_all.add_metric([model_name], statistics.is_forwarding_all)
        failures.add_metric([model_name], statistics.teacher_failure_count)
        tokens.add_metric([model_name, "input"], cascade.teacher.client.input_token_count)
        tokens.add_metric([model_name, "output"], cascade.teacher.client.output_token_count)
    if cascades:
        yield from (decisions, local_rate, agreement, forwarding_all, failures, tokens)
