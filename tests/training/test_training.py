import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from finetune import Decider, InputError
from finetune.checkpoint.format import WEIGHTS, Checkpoint
from finetune.data.rows import parse_requests
from finetune.model.packing import Example
from finetune.training import arguments, backbone, hyperparameters, pipeline
from finetune.training.trainer import DecisionTrainer
from tests.support import ROOT, compute_logits, make_mixed_requests, make_rows, run_training

ROWS = make_rows(70, replies=True, instructions=3)
STEPS = {"max_steps": 10, "learning_rate": 2e-3}


def compute_test_logits(checkpoint):
    decider = Decider.from_pretrained(checkpoint.folder)
    return compute_logits(decider, decider.renderer.render(parse_requests(make_mixed_requests(8))))


@pytest.fixture(scope="module")
def uninterrupted(base, tmp_path_factory):
    return run_training(base(), tmp_path_factory.mktemp("uninterrupted") / "run", ROWS, STEPS | {"save_steps": 3})


def test_training_learns_decisions_and_replies(converged_checkpoint):
    assert (
        converged_checkpoint.training["held_out"]["model"]
        > 0.95
        > converged_checkpoint.training["held_out"]["majority"]
    )
    decisions = Decider.from_pretrained(converged_checkpoint.folder).decide_batch(
        ["yes it sure", "the bad stop", "maybe which file"], reply=True
    )
    assert [(d.label, d.reply) for d in decisions] == [
        ("[CONFIRM]", ""),
        ("[REJECT]", "I refuse that"),
        ("[QUERY_MORE]", "Which one do you mean?"),
    ]


@pytest.mark.parametrize(
    "options", [{"method": "lora"}, {"method": "head"}, {"method": "full"}, {"quantize_bits": 4}], ids=str
)
def test_embeddings_stay_frozen_and_the_checkpoint_matches_the_trained_model(base, tmp_path, monkeypatch, options):
    seen, install = {}, backbone.install_added_embeddings
    monkeypatch.setattr(
        backbone,
        "install_added_embeddings",
        lambda lm, ids, rows: (seen.update(rows=rows.clone()), install(lm, ids, rows)),
    )
    collect = pipeline.collect_stored_weights
    monkeypatch.setattr(
        pipeline, "collect_stored_weights", lambda model, *rest: (seen.update(model=model), collect(model, *rest))[1]
    )
    checkpoint = run_training(base(), tmp_path / "run", ROWS, {"weight_decay": 0.1, "learning_rate": 2e-3}, **options)
    live = seen["model"].lm.get_input_embeddings().weight[checkpoint.prompt_format.new_ids]
    assert torch.equal(live, seen["rows"]) and torch.equal(
        load_file(checkpoint.get_file_path(WEIGHTS))["token_rows"], live
    )
    assert len(live.unique(dim=0)) == 4
    prompts = checkpoint.create_renderer().render(parse_requests(make_mixed_requests(8)))
    with torch.no_grad():
        expected = seen["model"].eval()([Example(prompt) for prompt in prompts])[0].numpy()
    assert np.abs(expected).max() > 0.05
    np.testing.assert_allclose(compute_test_logits(checkpoint), expected, atol=1e-3)


@pytest.mark.parametrize("step", [3, 9], ids=["first epoch", "second epoch"])
def test_a_resumed_run_equals_an_uninterrupted_one(base, tmp_path, uninterrupted, step):
    shutil.copytree(uninterrupted.folder / f"checkpoint-{step}", tmp_path / f"run/checkpoint-{step}")
    (tmp_path / "run/checkpoint-99").mkdir()  # a save that was killed
    with pytest.raises(InputError, match="unfinished run"):
        run_training(base(), tmp_path / "run", ROWS, STEPS)
    with pytest.raises(InputError, match="rows, labels or splits differ"):
        run_training(base(), tmp_path / "run", ROWS[1:], STEPS | {"resume_from_checkpoint": True})
    resumed = run_training(base(), tmp_path / "run", ROWS, STEPS | {"resume_from_checkpoint": True})
    assert resumed.files[WEIGHTS] == uninterrupted.files[WEIGHTS]


@pytest.mark.parametrize("change", ["accumulation", "parts", "activation checkpointing"])
def test_micro_batching_does_not_change_the_result(base, tmp_path, monkeypatch, change):
    # Plain SGD with no clipping, since Adam and clipping would both hide a gradient of the wrong size.
    plain = {"optim": "sgd", "max_grad_norm": 0, "learning_rate": 0.05}
    whole = run_training(base(), tmp_path / "whole", ROWS, plain, head_learning_rate=0.02)
    if change == "parts":
        monkeypatch.setattr(arguments, "compute_token_budget", lambda *_: 40)
    plain |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2} if change == "accumulation" else {}
    plain |= {"activation_checkpointing": change == "activation checkpointing"}
    np.testing.assert_allclose(
        compute_test_logits(run_training(base(), tmp_path / "run", ROWS, plain, head_learning_rate=0.02)),
        compute_test_logits(whole),
        atol=2e-3,
    )


@pytest.mark.parametrize("bits", [4, 8])
def test_gradients_pass_through_a_quantized_base(base, tmp_path, bits):
    steps, options = {"optim": "sgd", "max_grad_norm": 0, "max_steps": 3, "warmup_steps": 0}, {"reply_weight": 0}
    exact, quantized = (
        load_file(
            run_training(base(), tmp_path / str(given), ROWS, steps, quantize_bits=given, **options).get_file_path(
                WEIGHTS
            )
        )
        for given in ("none", bits)
    )
    name = "model.layers.0.mlp.up_proj.lora_B.weight"  # all of its gradient comes through a frozen product
    assert 0.5 < quantized[name].float().norm() / exact[name].float().norm() < 2


def test_two_torchrun_processes_match_one(base, tmp_path, uninterrupted):
    flags = f"--model_name_or_path {base()} --dataset_path {uninterrupted.folder}.jsonl --output_dir {tmp_path / 'run'}"
    flags += " --decision_layer 2 --max_steps 10 --learning_rate 2e-3 --per_device_train_batch_size 4"
    launch = "-m torch.distributed.run --nproc_per_node 2 --rdzv_backend c10d --rdzv_endpoint 127.0.0.1:0 "
    launch += "--local_addr 127.0.0.1"
    subprocess.run([sys.executable, *launch.split(), ROOT / "run_finetune.py", *flags.split()], check=True, timeout=300)
    np.testing.assert_allclose(
        compute_test_logits(Checkpoint.load(tmp_path / "run")), compute_test_logits(uninterrupted), atol=2e-3
    )


def test_a_nan_loss_stops_the_run(base, tmp_path):
    with pytest.raises(InputError, match="NaN"):
        run_training(base(), tmp_path / "run", ROWS, {"learning_rate": 1e30})
    assert not (tmp_path / "run/checkpoint.json").exists()


def test_the_best_weights_are_kept_unless_the_last_are_requested(base, tmp_path, monkeypatch):
    evaluate = DecisionTrainer.evaluate

    def corrupt_last_step(self, **options):
        if self.state.global_step == 60:
            torch.nn.init.normal_(self.model.head.classifier.weight)
        return evaluate(self, **options)

    monkeypatch.setattr(DecisionTrainer, "evaluate", corrupt_last_step)
    record = run_training(base(), tmp_path / "run", make_rows(300), {"max_steps": 60}, head_learning_rate=3e-3).training
    assert 0 < record["best_step"] < 60 and record["held_out"]["model"] > 0.8
    steps = {"max_steps": 60, "load_best_model_at_end": False}
    record = run_training(base(), tmp_path / "last", make_rows(300), steps, head_learning_rate=3e-3).training
    assert record["best_step"] == 60 and record["held_out"]["model"] < 0.8


def test_a_finished_run_and_foreign_files_are_not_replaced_unasked(
    base, tmp_path, converged_checkpoint, copy_checkpoint
):
    directory = copy_checkpoint(converged_checkpoint).folder
    with pytest.raises(InputError, match="--overwrite_output_dir"):
        run_training(base(), directory, ROWS)
    with pytest.raises(InputError, match="NaN"):
        run_training(base(), directory, ROWS, {"learning_rate": 1e30}, overwrite_output_dir=True)
    assert (
        Checkpoint.load(directory).get_file_path(WEIGHTS).read_bytes()
        == converged_checkpoint.get_file_path(WEIGHTS).read_bytes()
    )
    assert (
        run_training(base(), directory, ROWS, overwrite_output_dir=True).files[WEIGHTS]
        != converged_checkpoint.files[WEIGHTS]
    )
    with pytest.raises(InputError, match="is not from a run"):
        run_training(base(), shutil.copytree(base(), tmp_path / "base"), ROWS, overwrite_output_dir=True)


@pytest.mark.parametrize("method", ["lora", "head"])
@pytest.mark.parametrize(
    "rows", [make_rows(2), [*make_rows(29), {"input": "odd", "output": "[RARE]"}]], ids=["two rows", "a rare label"]
)
def test_tiny_data_trains_on_default_settings(base, tmp_path, rows, method):
    checkpoint = run_training(base(), tmp_path / "run", rows, decision_layer="auto", method=method)
    assert Decider.from_pretrained(checkpoint.folder).decide("odd").label in {row["output"] for row in rows}


def test_a_lexical_task_gets_a_lower_layer_than_a_reasoning_task(base, tmp_path):
    rows = make_rows(300)
    noise = [row | {"output": "AB"[n // 3 % 2]} for n, row in enumerate(rows)]
    runs = [
        run_training(base(), tmp_path / f"run{n}", data, decision_layer="auto") for n, data in enumerate([rows, noise])
    ]
    assert [checkpoint.architecture.decision_layer for checkpoint in runs] == [2, 3]


def test_a_few_rows_of_many_labels_get_a_low_layer(base, tmp_path):
    rows = [row | {"output": f"L{index % 20}"} for index, row in enumerate(make_rows(60))]
    checkpoint = run_training(base(), tmp_path / "run", rows, decision_layer="auto")
    assert checkpoint.architecture.decision_layer == 2 and checkpoint.training["arguments"]["learning_rate"] == 3e-3


def test_cosine_loss_increases_target_similarity(base, tmp_path, monkeypatch):
    models, collect, rows = [], pipeline.collect_stored_weights, make_rows(300)
    monkeypatch.setattr(
        pipeline, "collect_stored_weights", lambda model, *rest: (models.append(model), collect(model, *rest))[1]
    )

    @torch.no_grad()
    def cosine(checkpoint):
        prompts = checkpoint.create_renderer().render(parse_requests(rows))
        cosines = models[-1].head.compute_cosines(models[-1].eval()([Example(prompt) for prompt in prompts])[2])
        return cosines[range(len(rows)), [checkpoint.protocol.labels.index(row["output"]) for row in rows]].mean()

    steps = {"max_steps": 60, "learning_rate": 3e-3, "label_smoothing_factor": 0}
    few = cosine(run_training(base(), tmp_path / "few", rows, steps, head_learning_rate=0.05))
    monkeypatch.setattr(hyperparameters, "FEW_ROWS", 0)
    many = cosine(run_training(base(), tmp_path / "many", rows, steps, head_learning_rate=0.05))
    assert few > many + 0.05


def test_a_long_row_is_refused_before_any_weights_load(base, tmp_path, monkeypatch):
    monkeypatch.setattr(backbone, "load_language_model", None)
    with pytest.raises(InputError, match="run.jsonl:71: the prompt is too long"):
        run_training(base(), tmp_path / "run", [*ROWS, {"input": "z" * 2000, "output": "[REJECT]"}])


def test_secrets_and_data_paths_stay_out_of_the_checkpoint(base, tmp_path):
    checkpoint = run_training(base(), tmp_path / "run", ROWS, {"hub_token": "hf_secret"}, warmup_ratio=1.0)
    stored = b"".join(path.read_bytes() for path in checkpoint.folder.iterdir())
    assert b"hf_secret" not in stored and str(tmp_path).encode() not in stored
    assert 0.99 < checkpoint.training["arguments"]["warmup_steps"] < 1
