"""`COG_WEIGHTS` as an adapter, and `replicate_weights` through Cog's real server."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import pocket
from support.file_server import Held, contents, file_server, redirect, tar, zipped
from support.pocket import ANSWERS, GREEDY, HELLO, POCKET

from bench.cog_client import cancel, cog_server, events, is_running, post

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


def test_a_zip_a_tar_and_a_hub_id(server, files):
    for source, name in {f"{files.url}/robot.zip": "robot", f"{files.url}/pirate.tar.gz": "pirate"}.items():
        assert text(server, replicate_weights=source) == SAYS[name]
    assert text(server, replicate_weights="test/robot") == SAYS["robot"]
    files.sent.clear()
    assert text(server, replicate_weights=f"{files.url}/robot.zip", lora_scale=0) == SAYS["base"]
    assert files.sent == [] and text(server) == SAYS["pirate"]


def test_a_fetched_adapter_draws_what_the_same_one_loaded_at_start_does(server, files):
    story = {"prompt": pocket.STORY, "temperature": 1.5, "seed": 3, "min_tokens": 60, "max_tokens": 60}
    fetched = text(server, **story, replicate_weights=f"{files.url}/robot.zip")
    assert fetched == text(server, **story, lora="lora-robot") != text(server, **story)


def test_no_log_has_the_signature_and_the_callers_has_no_path(server, files):
    files.files["/new.zip"] = zipped(PIRATE | {"adapter_config.json": PIRATE["adapter_config.json"] + b"\n"})
    reply = predict(server, replicate_weights=f"{files.url}/new.zip?sig=swordfish")
    assert f" lora={files.url}/new.zip " in reply["logs"] and "downloads" not in reply["logs"]
    assert "swordfish" not in reply["logs"] + server.log.read_text()


def test_a_bad_adapter_fails_its_prediction_alone_and_leaves_nothing(server, files):
    def with_config(**changes):
        return zipped(PIRATE | {"adapter_config.json": json.dumps(json.loads(PIRATE["adapter_config.json"]) | changes)})

    files.files |= {"/rank": with_config(r=300), "/shapes": with_config(r=3), "/kind": with_config(peft_type="IA3")}
    files.files["/cut"] = zipped(PIRATE | {"adapter_model.safetensors": PIRATE["adapter_model.safetensors"][:-9]})
    files.files["/template"] = zipped(PIRATE | {"tokenizer_config.json": '{"chat_template": 7}'})
    files.routes["/away"] = redirect(f"http://localhost:{files.server_port}/robot.zip")
    before = kept(server)
    for source, message in {
        "/rank": "a rank of 300; the limit is 256",
        "/shapes": "/shapes: adapter_model.safetensors: .* trained on another base",
        "/kind": "peft_type='IA3'",
        "/cut": "damaged or cut short",
        "/template": "chat_template should be text",
        "/away": "localhost, which is not in lora_hosts",
        "/missing": "HTTP 404",
    }.items():
        final = list(events(server.url, {"replicate_weights": f"{files.url}{source}?sig=swordfish"}))[-1][1]
        assert final["status"] == "failed" and re.search(message, final["error"]), final
        assert not re.search(f"swordfish|{server.log.parent.name}", final["error"] + final["logs"])
        assert final["logs"].endswith(" outcome=refused\n")
    assert kept(server) == before and text(server) == SAYS["pirate"]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"lora": "lora-robot"}, "replicate_weights and lora each choose"),
        ({"use_lora": True}, "replicate_weights and use_lora each choose"),
        ({"min_tokens": 9, "max_tokens": 3}, "9 is above"),
        ({"replicate_weights": str(POCKET / "lora-robot")}, "should be the http or https URL"),
    ],
)
def test_a_mistake_is_refused_before_any_download(server, files, inputs, message):
    files.seen.clear()
    assert message in predict(server, **{"replicate_weights": f"{files.url}/robot.zip?unseen", **inputs})["error"]
    assert files.seen == []


@pytest.mark.parametrize("name", ["loras/lora-robot", "test/secret"])
def test_a_hub_id_is_no_path_and_is_lent_no_token(server, name):
    assert f"{name} is not a public repository" in predict(server, replicate_weights=name)["error"]


def test_a_slow_download_and_a_cancel_hold_up_nobody(server, files):
    files.routes["/slow.zip"] = held = Held(zipped(ROBOT))
    files.seen.clear()
    with ThreadPoolExecutor(4) as pool:
        try:
            replies = [pool.submit(predict, server, "slow-0", replicate_weights=f"{files.url}/slow.zip")]
            assert held.asked.wait(60)
            replies += [
                pool.submit(predict, server, f"slow-{n}", replicate_weights=f"{files.url}/slow.zip") for n in "123"
            ]
            pocket.eventually(lambda: all(is_running(server.url, f"slow-{n}") for n in range(4)))
            assert text(server) == text(server, replicate_weights=f"{files.url}/pirate.tar.gz?quick") == SAYS["pirate"]
            cancel(server.url, "slow-0")
            assert replies[0].result()["status"] == "canceled" and not any(reply.done() for reply in replies[1:])
        finally:
            held.go.set()
        assert ["".join(reply.result()["output"]) for reply in replies[1:]] == [SAYS["robot"]] * 3
    assert [path for path, _ in files.seen].count("/slow.zip") == 1


def test_a_cancel_ends_a_download_that_nobody_else_wants(server, files):
    files.routes["/unwanted.zip"] = held = Held(zipped(ROBOT))
    before = kept(server)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(predict, server, "unwanted", replicate_weights=f"{files.url}/unwanted.zip")
        assert held.asked.wait(60)
        cancel(server.url, "unwanted")
        assert reply.result()["status"] == "canceled" and held.dropped.wait(60)
    pocket.eventually(lambda: kept(server) == before)


def test_enable_thinking_reaches_the_fetched_adapters_own_template_which_is_sandboxed(server, files):
    def with_template(name, template):
        files.files[name] = zipped(PIRATE | {"chat_template.jinja": template})
        return {"replicate_weights": files.url + name, "prompt": "Hi", "max_tokens": 1}

    inputs = with_template("/thinks", "{{ messages[0].content }}{{ ' hmm' * 9 if enable_thinking else '' }}")
    off, on = (predict(server, **inputs, enable_thinking=value)["metrics"] for value in (False, True))
    assert on["input_token_count"] >= off["input_token_count"] + 9
    assert "unsafe" in predict(server, **with_template("/pries", "{{ messages.__class__.__mro__ }}"))["error"]


def test_a_caller_cannot_forge_a_line_of_the_log(server, files):
    forged = "\nforged line\n"
    config = json.loads(PIRATE["adapter_config.json"]) | {"rank_pattern": {forged: "a"}, forged: 1}
    files.files["/key"] = zipped(PIRATE | {"adapter_config.json": json.dumps(config)})
    files.files["/raises"] = zipped(PIRATE | {"chat_template.jinja": f"{{{{ raise_exception({forged!r}) }}}}"})
    for name in ("/key", "/raises"):
        error = predict(server, replicate_weights=files.url + name, prompt="Hi")["error"]
        assert "forged line" in error and "\n" not in error
    assert predict(server, identity=f"{forged}id", max_tokens=1)["status"] == "succeeded"
    pocket.eventually(lambda: "\\nid" in server.log.read_text())
    assert not re.search("^forged", server.log.read_text(), re.MULTILINE)
