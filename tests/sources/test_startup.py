"""Telling whether `COG_WEIGHTS` is a model or an adapter, from each kind of source."""

import json

import pytest
from support import pocket
from support.file_server import contents, zipped
from support.pocket import POCKET

from cogmill import ModelError
from cogmill.inputs.startup import cog_options, warmed


def test_an_adapter_leaves_the_base_to_the_flag_the_folder_or_the_default(server, tmp_path):
    server.files["/a.zip"] = zipped({f"out/{name}": data for name, data in contents("lora-robot").items()} | {"a": ""})
    (tmp_path / "a.zip").write_bytes(server.files["/a.zip"])
    local = ("lora-pirate", "lora-robot/adapter_model.bin", "gguf/lora-pirate.gguf")
    for weights in ("test/pirate", f"{server.url}/a.zip", "a.zip", *(str(POCKET / name) for name in local)):
        assert cog_options({}, weights) == {"loras": {"COG_WEIGHTS": weights}, "skip_bad_loras": True}
    pocket.copy("fp16", tmp_path / "weights")
    assert cog_options({}, "a.zip")["model"] == "weights/fp16"
    options = cog_options({"model": "test/pocket", "revision": "exl2"}, "test/pirate")
    assert (options["model"], options["revision"], options["loras"]["COG_WEIGHTS"]) == (
        "test/pocket",
        "exl2",
        "test/pirate",
    )
    options = cog_options({"revision": "main"}, "test/pirate")
    assert "revision" not in options and options["loras"] == {"COG_WEIGHTS": "test/pirate@main"}


def test_a_model_stays_the_model_even_with_an_adapter_beside_it(server, tmp_path, caplog):
    server.files["/m.zip"] = zipped(merged := contents("gptq-4bit") | contents("lora-pirate"))
    server.repositories["test/merged"] = {"main": merged}
    pocket.copy("fp16", tmp_path / "weights")
    for weights in ("test/pocket", "test/merged", f"{server.url}/m.zip", str(POCKET / "fp16"), str(POCKET / "gguf")):
        assert cog_options({}, weights) == {"model": weights, "loras": {}, "skip_bad_loras": True}
    assert not [name for name, _ in server.sent if name.endswith(".safetensors")]
    assert cog_options({"model": "test/two"}, "test/pocket")["model"] == "test/two"
    assert "COG_WEIGHTS is not used" in caplog.text


def test_the_base_never_answers_in_place_of_an_adapter_that_cannot_be_loaded(server, tmp_path):
    flags = {"model": POCKET / "fp16", "device": "cpu"}
    pocket.edit_json(pocket.copy("lora-pirate", tmp_path) / "adapter_config.json", r=3)
    with pytest.raises(ModelError, match=r"adapter to be served could not be loaded: .*another base"):
        warmed(cog_options(flags, "lora-pirate"))
    with pytest.raises(ModelError, match="lora-parrot does not exist"):
        cog_options(flags, "lora-parrot")


def test_a_revision_goes_with_the_adapter_that_is_the_model_and_the_base_has_its_own(server):
    files = server.repositories["test/pirate"]["main"]
    config = json.loads(files["adapter_config.json"]) | {"base_model_name_or_path": "test/pocket", "revision": "exl2"}
    server.repositories["test/pirate"]["v2"] = files | {"adapter_config.json": json.dumps(config).encode()}
    want = {"model": "test/pocket@exl2", "loras": {"COG_WEIGHTS": "test/pirate@v2"}, "skip_bad_loras": True}
    assert cog_options({"model": "test/pirate", "revision": "v2"}) == want
