from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_api
from support.file_server import contents, file_server
from urllib3.util import Retry

from cogmill.sources import archive, hub, retry


@pytest.fixture
def server(monkeypatch, tmp_path):
    with file_server() as running:
        gptq = contents("gptq-4bit")
        running.repositories = {
            "test/pocket": {"main": gptq | {"pytorch_model.bin": b"unused"}, "exl2": contents("exl2-2.8bpw")},
            "test/two": {"main": gptq | {"other.safetensors": gptq["model.safetensors"]}},
            "test/pirate": {"main": contents("lora-pirate")},
        }
        monkeypatch.setattr(constants, "ENDPOINT", running.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", running.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(hf_api.api, "endpoint", running.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_TOKEN", "hf_swordfish")
        monkeypatch.setattr(hub, "_RETRY", Retry(total=2))
        monkeypatch.setattr(archive, "_RETRY", Retry(total=1))
        monkeypatch.chdir(tmp_path)
        assert huggingface_hub.hf_hub_url("a/b", "c").startswith(running.url)
        yield running


@pytest.fixture
def waits(monkeypatch):
    """The pauses between tries, which take no time."""
    asked = []
    monkeypatch.setattr(retry, "time", SimpleNamespace(sleep=asked.append))
    return asked
