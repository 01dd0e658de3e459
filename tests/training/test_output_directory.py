"""A run deletes and replaces only what it wrote, and applies every option that it accepts."""

import json
import shutil

import pytest

from finetune import Decider, InputError
from finetune.training import backbone
from tests.support import make_rows, run_training, write_jsonl

ROWS = make_rows(40)
STEPS = {"max_steps": 4, "save_steps": 1}


def write_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("the user's")


@pytest.mark.parametrize("overwrite", [False, True])
def test_training_keeps_directories_of_other_tools(base, tmp_path, overwrite):
    names = ["checkpoint-best/a.bin", "checkpoint-100/optimizer.pt", "checkpoint-2/optimizer.pt", ".staging/a", ".lock"]
    write_files(tmp_path / "run", names)
    run_training(base(), tmp_path / "run", ROWS, STEPS | {"save_total_limit": 1}, overwrite_output_dir=overwrite)
    assert [(tmp_path / "run" / name).read_text() for name in names] == ["the user's"] * len(names)
    assert {path.name[11:] for path in (tmp_path / "run").glob("checkpoint-*")} == {"best", "100", "2", "4"}


def test_overwriting_keeps_files_that_the_user_added_or_edited(base, tmp_path, cli):
    directory = run_training(base(), tmp_path / "run", ROWS, STEPS).folder
    names = ["README.md", "checkpoint-2/notes.txt"]
    write_files(directory, names)
    new_rows = write_jsonl(tmp_path / "new.jsonl", make_rows(30, seed=1))
    assert cli("calibrate", "--model_path", directory, "--dataset_path", new_rows)[0] == 0
    run_training(base(), directory, ROWS, method="head", overwrite_output_dir=True)
    run_training(base(), directory, ROWS, overwrite_output_dir=True)
    assert [(directory / name).read_text() for name in names] == ["the user's"] * 2
    write_files(directory, ["tokenizer_config.json"])
    with pytest.raises(InputError, match="tokenizer_config.json .* was edited"):
        run_training(base(), directory, ROWS, overwrite_output_dir=True)


def test_a_run_that_finished_after_the_first_check_is_not_replaced(base, tmp_path, converged_checkpoint, monkeypatch):
    prepare = backbone.prepare_data

    def finish_another_run(*arguments):
        shutil.copytree(converged_checkpoint.folder, tmp_path / "run")
        return prepare(*arguments)

    monkeypatch.setattr(backbone, "prepare_data", finish_another_run)
    with pytest.raises(InputError, match="holds a finished run"):
        run_training(base(), tmp_path / "run", ROWS)
    assert (tmp_path / "run/checkpoint.json").read_bytes() == (
        converged_checkpoint.folder / "checkpoint.json"
    ).read_bytes()


def test_resume_names_a_changed_option_and_an_older_release(base, tmp_path):
    step = run_training(base(), tmp_path / "first", ROWS, STEPS | {"learning_rate": 1e-3}).folder / "checkpoint-2"
    resume = {"max_steps": 4, "resume_from_checkpoint": str(step)}
    with pytest.raises(InputError, match="--learning_rate is 0.5, but the saved step has 0.001"):
        run_training(base(), tmp_path / "run", ROWS, resume | {"learning_rate": 0.5})
    manifest = json.loads((step / "checkpoint.json").read_text())
    del manifest["training"]["resume_options"]
    (step / "checkpoint.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="release 0.3.0"):
        run_training(base(), tmp_path / "run", ROWS, resume | {"learning_rate": 1e-3})


@pytest.mark.parametrize(
    "option", [{"metric_for_best_model": "f1"}, {"greater_is_better": True}, {"remove_unused_columns": True}], ids=str
)
def test_a_trainer_option_that_cannot_apply_is_refused(base, tmp_path, option):
    with pytest.raises(InputError, match=next(iter(option))):
        run_training(base(), tmp_path / "run", ROWS, option)


def test_identical_texts_with_two_labels_get_even_probabilities(base, tmp_path):
    rows = [{"text": "same text", "label": "ab"[index % 2]} for index in range(40)]
    for method in ("lora", "head"):
        checkpoint = run_training(base(), tmp_path / method, rows, {"max_steps": 50}, method=method)
        probability = Decider.from_pretrained(checkpoint.folder).decide("same text").probabilities["[A]"]
        assert probability == pytest.approx(0.5, abs=0.1)


def test_a_base_model_without_a_tokenizer_or_with_an_adapter_is_refused(base, tmp_path):
    bare = shutil.copytree(base("qwen2"), tmp_path / "bare", ignore=shutil.ignore_patterns("token*", "*.jinja"))
    with pytest.raises(InputError, match="Save the model's tokenizer"):
        run_training(bare, tmp_path / "run", ROWS)
    adapted = shutil.copytree(base(), tmp_path / "adapted")
    (adapted / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match="Merge the adapter"):
        run_training(adapted, tmp_path / "run", ROWS)
