"""`COG_WEIGHTS` as an adapter, and `replicate_weights` through Cog's real server."""

import os

import pytest
from support import pocket
from support.file_server import contents, file_server, tar, zipped
from support.pocket import ANSWERS, GREEDY, HELLO

from bench.cog_client import cog_server, post

PIRATE, ROBOT = contents("lora-pirate"), contents("lora-robot")
SAYS = {name.removeprefix("lora-"): answer for name, answer in ANSWERS[HELLO].items()}


@pytest.fixture(scope="module")
def files():
    with file_server() as running:
        running.files = {"/pirate.tar.gz": tar(PIRATE, "w:gz"), "/robot.zip": zipped(ROBOT)}
        running.repositories = {"test/robot": {"main": ROBOT}, "test/secret": {"main": PIRATE}}
        running.private = {"test/secret"}
        yield running


@pytest.fixture(scope="module")
def server(tmp_path_factory, files):
    """As Replicate starts a fine-tune: the base is in weights/, and the pirate comes in COG_WEIGHTS."""
    folder = tmp_path_factory.mktemp("project")
    pocket.copy("gptq-4bit", folder / "weights")
    pocket.copy("lora-robot", folder / "loras")
    variables = {
        "COG_WEIGHTS": f"{files.url}/pirate.tar.gz?sig=swordfish",
        "COGMILL_LORA_HOSTS": "127.0.0.1",
        "HF_ENDPOINT": files.url,
        "HF_TOKEN": "hf_swordfish",
    }
    flags = ("--max-batch", 8, "--threads", 1, "--cache-dir", "downloads")
    with cog_server(*flags, log=folder / "log", environment=os.environ | variables) as running:
        yield running


def predict(server, identity=None, **inputs):
    return post(server.url, GREEDY | inputs, identity=identity).json()


def text(server, **inputs):
    reply = predict(server, **inputs)
    assert reply["status"] == "succeeded", reply
    return "".join(reply["output"])


def kept(server):
    return set(server.log.parent.glob("downloads/callers/*"))


def test_the_adapter_of_cog_weights_applies_where_no_other_is_named(server):
    assert text(server) == SAYS["pirate"]
    assert text(server, use_lora=True) == text(server, lora="lora-robot") == SAYS["robot"]
    assert text(server, lora_scale=0) == SAYS["base"]
