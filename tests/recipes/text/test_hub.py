"""Models by their names on the hub, which here is a mock on loopback."""

import hashlib
import json
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import huggingface_hub
import pytest
import transformers
from huggingface_hub import constants

import swarm
from swarm.recipes.text import init_from
from swarm.recipes.text.models import hf as hf_models
from tests import hf

NAME, COMMIT, GENERATION = "org/model", "1" * 40, "generation_config.json"
GATED, BROKEN = (401, "GatedRepo"), (507, "")  # the client would wait and retry after the usual 5xx codes


class Hub(ThreadingHTTPServer):
    """Serves a folder as one model. `refusals` maps a file's name, or "api", to a status and the hub's error code."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.refusals, self.conversions = folder, {}, []
        self.downloads = {}  # each file's name, and the revision that was asked for

    def answer(self, path):
        if NAME not in path:
            return 401, "RepoNotFound", b""
        name = "api" if path.startswith("/api/") else path.rpartition("/")[2]
        if name in self.refusals:
            return *self.refusals[name], b""
        if name != "api":
            file = self.folder / name
            return (200, "", file.read_bytes()) if file.is_file() else (404, "EntryNotFound", b"")
        files = {file.name: file.stat().st_size for file in self.folder.iterdir()}
        tree = [{"type": "file", "path": name, "size": size, "oid": COMMIT} for name, size in files.items()]
        info = {"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        return 200, "", json.dumps(tree if "/tree/" in path else info).encode()


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, code, self.body = self.server.answer(urlsplit(self.path).path)
        self.send_response(status)
        etag = (hashlib.sha256 if self.path.endswith(".safetensors") else hashlib.sha1)(self.body).hexdigest()
        headers = {"X-Error-Code": code, "X-Repo-Commit": COMMIT, "ETag": etag, "Content-Length": len(self.body)}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        *_, revision, name = urlsplit(self.path).path.split("/")
        self.server.downloads[name] = revision
        self.do_HEAD()
        self.wfile.write(self.body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """No other host can be looked up, and a recorder stands in for transformers' converter."""
    with Hub(hf.llama(tmp_path / "published")) as server:
        endpoint, look_up = f"http://127.0.0.1:{server.server_port}", socket.getaddrinfo

        def only_loopback(host, *arguments, **keywords):
            assert host == "127.0.0.1"
            return look_up(host, *arguments, **keywords)

        def convert(name, **keywords):
            server.conversions.append(name)
            return None, None, False

        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_CACHE": str(tmp_path / "hub cache"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
        monkeypatch.setattr(transformers.modeling_utils, "auto_conversion", convert)
        monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def as_hf(name=NAME):
    """Loads it as `--model hf:NAME` does, and returns the generation config that the run would keep."""
    model = hf_models.describe(name, None)
    hf_models.pretrained(model, name)
    return model.generation


def as_llama(name=NAME):
    """The same for `--model llama --init-from NAME`."""
    return init_from.initial_weights(swarm.Config(model="llama", init_from=f"hf:{name}")).spec.origin.generation


both_ways = pytest.mark.parametrize("load", [as_hf, as_llama])


@both_ways
def test_a_model_brings_its_end_tokens_and_then_needs_no_hub(hub, monkeypatch, load):
    assert json.loads(load())["eos_token_id"] == [1, 3]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert json.loads(load())["eos_token_id"] == [1, 3]


@both_ways
def test_a_model_may_have_no_generation_config(hub, caplog, load):
    (hub.folder / GENERATION).unlink()
    assert load() is None
    hub.refusals[GENERATION] = BROKEN  # the cache remembers that there is none
    assert load() is None
    assert "assuming" not in caplog.text


@both_ways
@pytest.mark.parametrize("refused", [[GENERATION], [GENERATION, "api"]])
def test_a_failed_download_of_the_generation_config_is_an_error(hub, load, refused):
    for name in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download(NAME, name)
    hub.refusals = dict.fromkeys(refused, BROKEN)
    with pytest.raises(swarm.UsageError, match=r"the download failed \(.*507.*try again"):
        load()


@both_ways
def test_offline_a_generation_config_that_may_be_missing_is_named(hub, monkeypatch, caplog, load):
    for name in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download(NAME, name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load() is None
    assert f"the cache has no {GENERATION} for {NAME}" in caplog.text


@both_ways
@pytest.mark.parametrize("gated", ["config.json", GENERATION, "model.safetensors"])
def test_a_gated_model_says_to_log_in(hub, load, gated):
    hub.refusals = {gated: GATED}
    with pytest.raises(swarm.UsageError, match=f"it is gated.*{NAME}.*log in with `hf auth login`"):
        load()


@both_ways
def test_an_unknown_name_may_be_mistyped_or_private(hub, load):
    with pytest.raises(swarm.UsageError, match=r"org/typo.*Check the name; if the model is private, log in"):
        load("org/typo")


@both_ways
@pytest.mark.parametrize("setting", [None, "0"])
def test_a_model_with_only_pickles_is_not_sent_to_the_converter(hub, monkeypatch, load, setting):
    (hub.folder / "model.safetensors").unlink()
    (hub.folder / "pytorch_model.bin").touch()
    if setting:
        monkeypatch.setenv("DISABLE_SAFETENSORS_CONVERSION", setting)
    with pytest.raises(swarm.UsageError, match="reads no pickles"):
        load()
    assert hub.conversions == []
    assert os.environ.get("DISABLE_SAFETENSORS_CONVERSION") == setting
    with pytest.raises(OSError, match="safetensors"):  # transformers by itself does call the recorder
        transformers.AutoModelForCausalLM.from_pretrained(NAME, use_safetensors=True)
    assert hub.conversions == [NAME]
