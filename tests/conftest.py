import shutil
from functools import cache

import pytest
from hypothesis import settings

from finetune.checkpoint.format import Checkpoint
from finetune.cli.main import main
from tests.support import create_base_model, create_encoder, make_rows, run_server, run_training

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """Start the slowest file first, so that the other worker runs the rest meanwhile."""
    items.sort(key=lambda item: item.path.name != "test_real_model.py")


@pytest.fixture(scope="session", autouse=True)
def key_file(tmp_path_factory):
    """Keep the key for training rows out of the user's data directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DECISION_TOKENS_KEY_FILE", str(tmp_path_factory.mktemp("key") / "seen_rows.key"))
        yield


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A tiny model's directory, by architecture."""
    return cache(lambda architecture="llama": create_base_model(tmp_path_factory.mktemp(architecture), architecture))


@pytest.fixture(scope="session")
def encoder_factory(tmp_path_factory):
    """A tiny encoder's directory, by architecture."""
    return cache(lambda architecture="bert": create_encoder(tmp_path_factory.mktemp(architecture), architecture))


@pytest.fixture(scope="session")
def checkpoint_factory(base, tmp_path_factory):
    """A checkpoint after a few steps with replies, by architecture and options. Tests must not change it."""

    @cache
    def create_checkpoint(architecture="llama", **options):
        rows, directory = make_rows(60, replies=True, instructions=3), tmp_path_factory.mktemp("trained") / "run"
        return run_training(
            base(architecture), directory, rows, {"learning_rate": 5e-3}, head_learning_rate=3e-3, **options
        )

    return create_checkpoint


@pytest.fixture(scope="session")
def converged_checkpoint(base, tmp_path_factory):
    """A checkpoint that has learned the task and its replies, on enough rows to measure its margins."""
    trainer = {"max_steps": 120, "per_device_train_batch_size": 16, "learning_rate": 5e-3}
    directory = tmp_path_factory.mktemp("good") / "run"
    return run_training(base(), directory, make_rows(900, replies=True, instructions=2), trainer, protocol="confirm")


@pytest.fixture(scope="session")
def server(converged_checkpoint, base, tmp_path_factory):
    """`converged_checkpoint`, a yes/no checkpoint, one with two instructions and one with an uncertified guarantee."""
    directory = tmp_path_factory.mktemp("served")

    def relabel_rows(names, instruction):
        rows = [row for row in make_rows(240) if row["output"] in names]
        return [row | {"instruction": instruction, "output": names[row["output"]]} for row in rows]

    yes_no = relabel_rows({"[CONFIRM]": "[YES]", "[REJECT]": "[NO]"}, "Is it fine?")
    levels = relabel_rows({"[CONFIRM]": "[LOW]", "[QUERY_MORE]": "[MEDIUM]", "[REJECT]": "[HIGH]"}, "How bad is that?")
    (directory / "wary.yaml").write_text("decisions: {YES: {max_miss_rate: 0.001}, NO: }")
    trainer = {"max_steps": 100, "per_device_train_batch_size": 16, "learning_rate": 5e-3}
    run_training(base(), directory / "yes_no", yes_no, method="head")
    run_training(base(), directory / "wary", yes_no, method="head", protocol=str(directory / "wary.yaml"))
    run_training(base(), directory / "two", yes_no + levels, trainer)
    paths = f"gate={converged_checkpoint.folder}", *(directory / name for name in ("yes_no", "two", "wary"))
    aliases = "--instruction_aliases", "Is it fine?=All well?"
    with run_server("--model_path", *paths, *aliases, "--monitoring_port", 0, env={"OMP_NUM_THREADS": "1"}) as process:
        yield process


@pytest.fixture
def copy_checkpoint(tmp_path):
    return lambda checkpoint: Checkpoint.load(shutil.copytree(checkpoint.folder, tmp_path / "copy"))


@pytest.fixture
def cli(capsys):
    """Run the command in this process, for its status, stdout and stderr."""

    def run(*words):
        capsys.readouterr()
        return main([str(word) for word in words]), *capsys.readouterr()

    return run
