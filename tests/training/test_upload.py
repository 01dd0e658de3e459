"""`--push_to_hub` against a mock Hub on loopback, and `--report_to`."""

import base64
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from finetune import Decider
from tests.support import make_rows, write_jsonl

TOKEN = "hf_mocktoken"


class MockHubHandler(BaseHTTPRequestHandler):
    """One repository, whose state is on the server."""

    def do_GET(self):
        hub = self.server
        siblings = [{"rfilename": name} for name in hub.files]
        self.send_json({"id": "owner/router", "private": hub.is_private, "siblings": siblings})

    def do_POST(self):
        hub = self.server
        body = self.rfile.read(int(self.headers["Content-Length"]))
        url = f"{constants.ENDPOINT}/owner/router"
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            self.send_json({"error": "Invalid token"}, 401)
        elif self.path == "/api/repos/create":
            exists = hub.is_private is not None
            if not exists:
                request = json.loads(body)
                hub.is_private = request.get("private", request.get("visibility") == "private")
            self.send_json({"url": url}, 409 if exists else 200)
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            self.send_json({"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in files]})
        elif "/commit/" in self.path and hub.is_full:
            self.send_json({"error": "Storage limit reached"}, 403)
        elif "/commit/" in self.path:
            files = [entry["value"] for entry in map(json.loads, body.splitlines()) if entry["key"] == "file"]
            hub.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            self.send_json({"commitUrl": f"{url}/commit/{'a' * 40}", "commitOid": "a" * 40})
        else:
            self.send_json({})

    def send_json(self, value, status=200):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        vars(server).update(files={}, is_private=None, is_full=False)
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def run_train(cli, encoder_factory, tmp_path, hub):
    flags = ["--dataset_path", write_jsonl(tmp_path / "rows.jsonl", make_rows(30)), "--output_dir", tmp_path / "router"]
    flags += ["--model_name_or_path", encoder_factory(), "--method", "head", "--decision_layer", 1]
    return lambda extra_flags: cli("train", *flags, *extra_flags.split())


def test_push_to_hub_uploads_only_the_checkpoint_to_a_private_repository(run_train, hub, tmp_path):
    (tmp_path / "router").mkdir()
    (tmp_path / "router" / "customers.csv").write_text("private")
    assert run_train(f"--push_to_hub True --hub_token {TOKEN} --save_steps 1")[0] == 0
    assert hub.is_private is True
    assert hub.files.keys() == {"checkpoint.json", "README.md", *json.loads(hub.files["checkpoint.json"])["files"]}
    assert "customers.csv" not in hub.files
    (tmp_path / "download").mkdir()
    for name, content in hub.files.items():
        assert TOKEN.encode() not in content
        (tmp_path / "download" / name).write_bytes(content)
    expected = Decider.from_pretrained(tmp_path / "router").decide("yes")
    assert Decider.from_pretrained(tmp_path / "download").decide("yes") == expected


def test_failed_upload_keeps_the_checkpoint(run_train, hub, tmp_path):
    hub.is_full = True
    status, _, errors = run_train(f"--push_to_hub True --hub_token {TOKEN} --hub_private_repo False")
    assert status == 2 and "Storage limit reached" in errors and "hf upload owner/router" in errors
    assert hub.is_private is False
    assert (tmp_path / "router" / "checkpoint.json").is_file()


@pytest.mark.parametrize(
    ("flags", "state", "message"),
    [
        ("", {}, "needs a token"),
        ("--hub_token wrong", {}, "cannot write to router"),
        (f"--hub_token {TOKEN} --hub_model_id a/b/c", {}, "--hub_model_id must be"),
        (f"--hub_token {TOKEN} --hub_strategy checkpoint", {}, "--hub_strategy must be"),
        (f"--hub_token {TOKEN}", {"is_private": False}, "owner/router is public"),
        (f"--hub_token {TOKEN}", {"is_private": True, "files": {"tokenizer.json": b""}}, "would be replaced"),
    ],
)
def test_push_to_hub_is_validated_before_training(run_train, hub, tmp_path, flags, state, message):
    vars(hub).update(state)
    status, _, errors = run_train(f"--push_to_hub True {flags}")
    assert status == 2 and message in errors
    assert not (tmp_path / "router").exists()


@pytest.mark.parametrize(
    ("name", "message"), [("tensorboard", "pip install tensorboard"), ("tensorbord", "Did you mean tensorboard")]
)
def test_unavailable_logger_fails_before_training(run_train, monkeypatch, tmp_path, name, message):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    status, _, errors = run_train(f"--report_to {name}")
    assert status == 2 and message in errors
    assert not (tmp_path / "router").exists()
