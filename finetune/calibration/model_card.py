"""What a checkpoint reports about itself: at the end of a run, and in its model card."""

from pathlib import Path

import yaml

from finetune.checkpoint.format import Checkpoint
from finetune.stats.certification import format_guarantee
from finetune.stats.quantization_margin import MIN_ROWS

_BASELINE_NAMES = {"model": "this model", "majority": "majority label", "tfidf": "TF-IDF"}


def format_training_summary(checkpoint: Checkpoint) -> list[str]:
    record = checkpoint.training
    if not record["rows"]["train"]:
        return ["Built from label names and descriptions alone, so the model is not scored. Add rows to improve it."]
    if not (accuracies := record.get("held_out")):
        return ["No rows could be held out, so the model is not scored. Add rows, or groups, of each label."]
    method = " by cross-validation" if record.get("fold_count", 1) > 1 else ""
    scores = ", ".join(f"{_BASELINE_NAMES.get(name, 'TF-IDF')} {value:.1%}" for name, value in accuracies.items())
    lines = [f"Held-out accuracy on {record['rows']['held_out']} rows{method}: {scores}."]
    if (head_accuracy := record.get("accuracy_without_words")) is not None:
        lines.append(f"TF-IDF logits lower the loss, so they are added to the head's, which get {head_accuracy:.1%}.")
    if accuracies["model"] <= accuracies["majority"]:
        lines.append("That is no better than the majority label. Add rows, or try a larger model.")
    elif accuracies["model"] < max(accuracies.values()):
        lines.append("That is worse than TF-IDF. Add rows, or try a larger model.")
    if comparison := record.get("previous_checkpoint"):
        lines.append(
            f"On {comparison['rows']} rows that neither was trained on, this model gets {comparison['accuracy']:.1%} "
            f"and the previous one {comparison['previous_accuracy']:.1%}."
        )
    return lines


def format_calibration_summary(checkpoint: Checkpoint) -> list[str]:
    calibration = checkpoint.calibration
    lines = [f"Calibrated on {calibration.row_count} rows."]
    if not calibration.row_count:
        lines = [
            "The model is uncalibrated: its probabilities are not estimates of accuracy. Run `finetune calibrate`."
        ]
    elif calibration.row_count < MIN_ROWS:
        lines[0] += " With so few, the probabilities are rough."
    return [*lines, *map(format_guarantee, calibration.guarantees)]


def format_model_card(checkpoint: Checkpoint) -> str:
    base = checkpoint.base
    architecture = checkpoint.architecture
    name = base.name_or_path if base.revision else Path(base.name_or_path).name
    header = {"library_name": "decision-tokens", "pipeline_tag": "text-classification"}
    header |= {"base_model": name} if base.revision else {}
    facts = [
        f"Base model: {name}" + (f" at {base.revision}" if base.revision else ""),
        f"Trained by method {architecture.method} on {checkpoint.training['rows']['train']} rows.",
        f"The head ({architecture.head}) reads layer {architecture.decision_layer}.",
        *(
            f"{question_name} ({question.type}): {' '.join(question.labels)}"
            for question_name, question in checkpoint.protocol.questions.items()
        ),
        *format_training_summary(checkpoint),
        *format_calibration_summary(checkpoint),
    ]
    usage = ['decider = Decider.from_pretrained("PATH")', 'decision = decider.decide("TEXT")']
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# Decision model\n\n{_format_code_block(facts)}\n\n"
        "Its probabilities and guarantees cover data like the rows that it was calibrated on. To use it:\n\n"
        f"{_format_code_block(['from finetune import Decider', *usage])}\n"
    )


def _format_code_block(lines: list[str]) -> str:
    """Indent as code, so that labels and question names are not read as Markdown."""
    return "\n".join(f"    {part}" for line in lines for part in line.splitlines())
