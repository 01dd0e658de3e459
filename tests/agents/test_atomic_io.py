import os

import pytest

from finetune.utils.atomic_io import stage_directory


def test_stage_directory_replaces_an_empty_directory_under_windows_rename_rules(tmp_path, monkeypatch):
    rename = os.rename

    def rename_without_overwriting(source, destination):
        if os.path.isdir(destination):
            raise PermissionError(destination)
        rename(source, destination)

    monkeypatch.setattr(os, "rename", rename_without_overwriting)
    monkeypatch.setattr(os, "replace", rename_without_overwriting)
    (tmp_path / "output").mkdir()
    with stage_directory(tmp_path / "output") as staged_path:
        (staged_path / "a").write_text("new")
    assert (tmp_path / "output/a").read_text() == "new"


def test_stage_directory_keeps_a_file_created_during_the_block(tmp_path):
    (tmp_path / "output").mkdir()
    with pytest.raises(OSError), stage_directory(tmp_path / "output"):
        (tmp_path / "output/a").write_text("saved")
    assert (tmp_path / "output/a").read_text() == "saved"
