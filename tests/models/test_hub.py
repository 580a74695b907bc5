"""The real client against a small hub on a loopback port, which can go down."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

import precision_lab as pl
from precision_lab.errors import InputError
from precision_lab.models.inventory import take_inventory
from precision_lab.models.loader import open_checkpoint
from precision_lab.models.stored.companions import companion_files
from tests.gguf_files import convert
from tests.models.test_adapters import PATH, V, factors, save_adapter

pytestmark = pytest.mark.usefixtures("quick_compilation")

NAME = "owner/model"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        file = self.server.folder / self.path.rpartition("/")[2]
        content = file.read_bytes() if file.is_file() else b""
        if self.path == f"/api/models/{self.server.listed}":
            files = [{"rfilename": each.name} for each in self.server.folder.iterdir()]
            content = json.dumps({"id": self.server.listed, "sha": "c" * 40, "siblings": files}).encode()
        self.send_response(self.server.failure or (200 if content else 404))
        if not self.server.failure and not content and self.server.names_errors:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *words):
        pass


@pytest.fixture
def hub(copy_checkpoint, tmp_path, monkeypatch):
    """Serves a sharded model, whose config.json and generation_config.json name different stop tokens."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder = copy_checkpoint("qwen2", eos_token_id=1)
    server.requests, server.failure, server.names_errors, server.listed = [], None, True, NAME
    (server.folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 3]}))
    endpoint = f"http://127.0.0.1:{server.server_port}"
    # What HF_ENDPOINT and HF_HUB_CACHE set when the client is imported.
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("names_errors", [True, False], ids=["hub", "mirror"])
def test_a_cached_model_asks_a_failing_hub_once_and_keeps_its_files(hub, names_errors):
    (hub.folder / "chat_template.jinja").write_text("{{ messages }}")
    hub.names_errors = names_errors
    online = open_checkpoint(NAME).identity()  # as any study does, though it reads no stop token
    hub.failure, hub.requests = 503, []
    pretrained = open_checkpoint(NAME)
    assert (pretrained.identity(), pretrained.end_tokens()) == (online, [2, 3])
    assert companion_files(pretrained.source).keys() == {"generation_config.json", "chat_template.jinja"}
    assert len(hub.requests) == 1


@pytest.mark.parametrize("names_errors", [True, False], ids=["hub", "mirror"])
def test_a_file_that_a_model_lacks_is_asked_for_once(hub, names_errors):
    hub.names_errors = names_errors
    open_checkpoint(NAME).end_tokens()
    lacking = [path for path in hub.requests if not (hub.folder / path.rpartition("/")[2]).is_file()]
    assert lacking and len(lacking) == len(set(lacking))


def test_a_closed_port_leaves_the_cache_to_answer(hub):
    (hub.folder / "generation_config.json").unlink()
    tensors = take_inventory(NAME).tensors
    open_checkpoint(NAME)
    hub.shutdown()
    hub.server_close()
    pretrained = open_checkpoint(NAME)
    assert pretrained.source.cache_only and not pretrained.source.may_hide("generation_config.json")
    assert (pretrained.end_tokens(), take_inventory(NAME).tensors) == ([1], tensors)


@pytest.mark.heavy
def test_a_new_process_whose_endpoint_is_down_keeps_the_stop_tokens(hub):
    open_checkpoint(NAME)
    hub.shutdown()
    hub.server_close()
    code = f"from precision_lab.models.loader import *; print(open_checkpoint({NAME!r}).end_tokens())"
    settings = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_HUB_OFFLINE": "0"}
    root, command = Path(__file__).parents[2], [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=root, env=os.environ | settings, capture_output=True, text=True, check=True)
    assert done.stdout == "[2, 3]\n"
    assert "Retrying" not in done.stderr


@pytest.mark.heavy
def test_stop_tokens_that_the_cache_cannot_settle_are_a_finding(hub, tmp_path):
    source = open_checkpoint(NAME).source
    source.find("tokenizer.json")
    source.find("generation_config.json").unlink()  # as where another program filled the cache
    hub.failure = 503
    (tmp_path / "a.jsonl").write_text('{"prompt": "Once"}')
    keys = {"regimes": "fp32", "new_tokens": 1, "batch_sizes": 1, "out": tmp_path}
    run = pl.run("greedy_divergence", model=NAME, text=tmp_path / "a.jsonl", **keys)
    assert "the stop tokens are config.json's: [1]" in " ".join(run.answer)
    assert run.table("continuations").prompt.tolist() == ["Once"]


@pytest.fixture
def gguf_hub(hub, tiny, tmp_path):
    hub.folder = tmp_path / "served"
    hub.folder.mkdir()
    convert(tiny, hub.folder / "a.gguf")
    return hub


@pytest.mark.parametrize("name", [NAME, f"{NAME}/a.gguf", f"{NAME}/F16/a.gguf@main"])
def test_a_gguf_file_is_fetched_and_then_opens_without_the_hub(gguf_hub, name):
    online = open_checkpoint(name).identity()
    assert (online["revision"], online["stored_dtypes"]) == ("c" * 40, ["F16", "F32"])
    gguf_hub.failure = 503
    assert open_checkpoint(name).identity() == online


def test_one_of_several_gguf_files_must_be_named_and_none_is_fetched_before(gguf_hub, tiny):
    convert(tiny, gguf_hub.folder / "b.gguf")
    (gguf_hub.folder / "config.json").write_text("{}")
    gguf_hub.listed = "owner/model-GGUF"
    with pytest.raises(InputError, match=r"several GGUF models\. Add one to its name: a\.gguf, b\.gguf"):
        open_checkpoint("owner/model-GGUF")
    assert not [path for path in gguf_hub.requests if path.endswith(".gguf")]
    with pytest.raises(InputError, match=r"has no c\.gguf"):
        open_checkpoint("owner/model-GGUF/c.gguf")


@pytest.mark.parametrize("names_errors", [True, False], ids=["hub", "mirror"])
def test_an_adapter_is_fetched_and_then_opens_without_the_hub(hub, names_errors, tiny, tmp_path):
    shape = open_checkpoint(str(tiny)).tensors[PATH].shape
    hub.folder = save_adapter(tmp_path / "served", factors(V, shape), base_model_name_or_path=str(tiny))
    hub.names_errors = names_errors
    online = open_checkpoint(NAME).identity()
    assert online["fingerprint"] == open_checkpoint(str(hub.folder)).identity()["fingerprint"]
    hub.failure = 503
    assert open_checkpoint(NAME).identity() == online


def test_an_adapter_takes_its_base_from_the_hub_at_its_revision(hub, tmp_path):
    shape = open_checkpoint(str(hub.folder)).tensors[PATH].shape
    folder = save_adapter(tmp_path / "lora", factors(V, shape), base_model_name_or_path=NAME, revision="v1")
    assert open_checkpoint(str(folder)).identity()["adapter"]["base_revision"] == "c" * 40
    assert f"/{NAME}/resolve/v1/config.json" in hub.requests
