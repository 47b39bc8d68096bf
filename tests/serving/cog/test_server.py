"""Cog's real server, driven over HTTP."""

import base64
import contextlib
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import requests
from support import pocket
from support.pocket import ANSWERS, GREEDY, HELLO, LIST, POCKET, STORY

from bench.cog_client import cancel, cancelled_at_once, cog_server, events, is_running, post, unread

ENDLESS = {"prompt": STORY, "min_new_tokens": 60000, "max_new_tokens": 60000}  # minutes of work, unless it is stopped


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Found as in the container: the one model under weights/, and the adapters under loras/."""
    folder = tmp_path_factory.mktemp("project")
    pocket.copy("exl2-2.8bpw", folder / "weights")
    pocket.copy("lora-pirate", folder / "loras")
    (folder / "loras/README.md").write_text("not an adapter")
    flags = ("--max-seq-len", 65536, "--max-batch", 8, "--threads", 1, "--allow-host", "mill.example")
    with cog_server(*flags, log=folder / "log") as running:
        yield running


def predict(server, **inputs):
    reply = post(server.url, inputs)
    assert reply.status_code == 200, reply.text
    return reply.json()


def text(server, **inputs):
    reply = predict(server, **inputs)
    assert reply["status"] == "succeeded", reply
    return "".join(reply["output"])


def until_output(stream):
    return next(data["chunk"] for name, data in stream if name == "output")


def assert_all_slots_free(server):
    """Eight endless requests can all start only if none is left over, in Cog or in the engine."""
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(contextlib.closing(events(server.url, ENDLESS))) for _ in range(8)]
        assert all(map(until_output, streams))


def test_a_plain_reply_with_its_log_and_metrics(server, llm):
    direct = llm.generate(HELLO, **GREEDY)
    reply = predict(server, **GREEDY, seed=7)
    assert "".join(reply["output"]) == ANSWERS[HELLO]["base"]
    assert all(reply["output"])
    assert "as it is" in reply["logs"]
    metrics = reply["metrics"]
    assert (metrics["input_token_count"], metrics["output_token_count"]) == (
        direct.prompt_tokens,
        direct.completion_tokens,
    )
    assert (metrics["finish_reason"], metrics["seed"]) == ("stop", 7)
    assert 0 < metrics["time_to_first_token"] < metrics["predict_time"] and metrics["tokens_per_second"] > 0


def test_a_streamed_reply_adds_up_to_the_whole(server):
    received = list(events(server.url, {**GREEDY, "use_lora": True}))
    chunks = [data["chunk"] for name, data in received if name == "output"]
    assert "".join(chunks) == ANSWERS[HELLO]["lora-pirate"]
    assert received[-1][0] == "completed" and received[-1][1]["output"] == chunks


def test_seeds_replay(server):
    story = {"prompt": STORY, "temperature": 1.0}
    zero, other = text(server, **story, seed=0), text(server, **story, seed=2**32 - 1)
    assert text(server, **story, seed=0) == zero != other
    unseeded = predict(server, **story)
    assert text(server, **story, seed=unseeded["metrics"]["seed"]) == "".join(unseeded["output"])


def test_limits_stops_and_replicates_names(server):
    for inputs, count in [
        ({"max_new_tokens": 1, "min_new_tokens": -1}, 1),
        ({"max_tokens": 2, "min_tokens": -1}, 2),
        ({"min_tokens": 40, "max_tokens": 40}, 40),
    ]:
        metrics = predict(server, **inputs)["metrics"]
        assert (metrics["output_token_count"], metrics["finish_reason"]) == (count, "length")
    assert text(server, **GREEDY, prompt=LIST, stop_sequences="zzz,###") == " 1. apples\n2. pears\n"
    assert text(server, **GREEDY, prompt="Count to seven.", stop_sequences=[", "]) == "one"
    assert text(server, **GREEDY, messages=[{"role": "user", "content": "Count to three."}]) == "one, two, three."


def test_top_k_is_off_at_minus_one(server):
    story = {"prompt": STORY, "temperature": 5.0, "seed": 1, "max_tokens": 12}
    assert text(server, **story, top_k=-1) == text(server, **story, top_k=0) != text(server, **story)


def test_cached_tokens_are_a_metric_and_part_of_the_one_line_in_the_log(server):
    inputs = {"prompt": "Remember this. " * 30, "max_tokens": 2, "use_lora": True, "cache_salt": "mine"}
    first, second = predict(server, **inputs), predict(server, **inputs)
    cached, tokens = second["metrics"]["cached_token_count"], second["metrics"]["input_token_count"]
    assert first["metrics"]["cached_token_count"] == 0 < cached == (tokens - 1) // 64 * 64
    (line,) = re.findall("^request .*", second["logs"], re.MULTILINE)
    assert f" lora=lora-pirate prompt_tokens={tokens} cached_tokens={cached} completion_tokens=2 " in line
    assert line.endswith(" outcome=length")
    assert "\x1b" not in server.log.read_text()


def test_predictions_share_a_prefix_only_under_the_same_salt(server):
    def cached(**salt):
        return predict(server, prompt="The code is 42. " * 20, max_tokens=1, **salt)["metrics"]["cached_token_count"]

    assert [cached(), cached(), cached(cache_salt=""), cached(cache_salt="a"), cached(cache_salt="b")] == [0] * 5
    assert cached(cache_salt="a") > 0 == cached()


def test_a_schema_or_a_pattern_holds_the_answer(server):
    properties = {"ripe": {"type": "boolean"}, "fruit": {"enum": ["apple", "pear"]}}
    schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    url = f"data:application/json;base64,{base64.b64encode(json.dumps(schema).encode()).decode()}"
    for seed, given in enumerate([json.dumps(schema), url]):
        jsonschema.validate(json.loads(text(server, json_schema=given, temperature=2.0, seed=seed)), schema)
    assert re.fullmatch("[0-9]{3}-[a-c]", text(server, regex="[0-9]{3}-[a-c]"))
    assert "should be JSON" in predict(server, json_schema="{")["error"]
    assert "one constraint at most" in predict(server, json_schema="{}", regex="a")["error"]


def test_tools_choices_and_stop_reach_the_model(server):
    tools = [{"name": "ripen", "parameters": {"properties": {"ripe": {"type": "boolean"}}, "required": ["ripe"]}}]
    url = f"data:application/json;base64,{base64.b64encode(json.dumps(tools).encode()).decode()}"
    for given in (tools, url):
        (call,) = json.loads(text(server, **GREEDY, prompt="Hi", tools=given, tool_choice="ripen"))["tool_calls"]
        assert call["function"]["name"] == "ripen" and json.loads(call["function"]["arguments"]).keys() == {"ripe"}
    assert text(server, choices=["apple", "pear"]) in ("apple", "pear")
    assert text(server, **GREEDY, prompt="Count to seven.", stop="two, three") == "one, "


def test_a_prompt_from_a_file_as_cogs_command_line_sends_it(server):
    url = f"data:text/plain;base64,{base64.b64encode(HELLO.encode()).decode()}"
    assert text(server, **GREEDY, prompt=url) == ANSWERS[HELLO]["base"]


@pytest.mark.parametrize("inputs", [{"temperature": -1}, {"top_k": "3"}, {"seed": 2**32}, {"max_new_tokens": 0}])
def test_a_value_out_of_range_is_a_422(server, inputs):
    reply = post(server.url, inputs)
    assert reply.status_code == 422 and next(iter(inputs)) in reply.text


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"lora": "parrot"}, "'parrot'.*lora-pirate"),
        ({"prompt": "🦙" * 17000}, r"680\d\d tokens.*65536"),
        ({"min_new_tokens": 9, "max_new_tokens": 3}, "9 is above.*3"),
        ({"messages": [{"role": "cancelled", "content": ""}]}, "role 'cancelled'"),
    ],
)
def test_bad_input_fails_before_any_output_and_the_next_request_works(server, inputs, message):
    received = list(events(server.url, inputs))
    assert "output" not in [name for name, _ in received]
    assert received[-1][1]["status"] == "failed" and re.search(message, received[-1][1]["error"])
    assert text(server, **GREEDY) == ANSWERS[HELLO]["base"]


def test_chunks_arrive_live_and_a_cancel_stops_the_work(server):
    stream = events(server.url, ENDLESS | {"use_lora": True}, identity="doomed")
    assert until_output(stream) and until_output(stream)
    cancel(server.url, "doomed")
    name, final = list(stream)[-1]
    assert (name, final["status"]) == ("completed", "canceled")
    assert text(server, **GREEDY) == ANSWERS[HELLO]["base"]
    assert_all_slots_free(server)


def test_a_cancel_as_the_prediction_starts_stops_the_work(server):
    """coglet's worker drops about a quarter of these."""
    for n in range(30):
        reply = cancelled_at_once(server.url, {"min_tokens": 3000, "max_tokens": 3000}, f"early-{n}")
        assert reply["status"] == "canceled" or "CancelationException" in reply["error"]
        assert reply["metrics"].get("output_token_count", 0) < 3000


def test_the_id_of_a_cancelled_prediction_can_be_used_again(server):
    for _ in range(5):
        stream = events(server.url, ENDLESS, identity="again")
        until_output(stream)
        cancel(server.url, "again")
        assert list(stream)[-1][1]["status"] == "canceled"
        pocket.eventually(lambda: not is_running(server.url, "again"))
        assert (
            post(server.url, {"min_tokens": 150, "max_tokens": 150}, identity="again").json()["status"] == "succeeded"
        )


@pytest.mark.parametrize("accept", ["text/event-stream", "application/json"])
def test_a_client_that_does_not_read_holds_its_slot_only_until_the_answer_ends(server, accept):
    body = {"id": f"unread-{accept[:4]}", "input": {"prompt": STORY, "min_tokens": 600, "max_tokens": 600}}
    pocket.eventually(lambda: requests.get(f"{server.url}/health-check", timeout=60).json()["status"] == "READY")
    with unread(f"{server.url}/predictions", body, accept):
        pocket.eventually(lambda: is_running(server.url, body["id"]))
        pocket.eventually(lambda: not is_running(server.url, body["id"]))
        assert_all_slots_free(server)


def test_a_disconnect_stops_the_work(server):
    with contextlib.closing(events(server.url, ENDLESS)) as stream:
        until_output(stream)
    pocket.eventually(lambda: leaves_a_plain_request(server))
    assert_all_slots_free(server)


def leaves_a_plain_request(server):
    try:
        requests.post(f"{server.url}/predictions", json={"input": ENDLESS}, timeout=0.5)
    except requests.Timeout:
        return True
    return False


def test_streams_at_once_keep_their_own_text_logs_and_metrics(server):
    def inputs(n):
        prompt = STORY if n % 2 else "Tell me a story."
        return {
            "prompt": prompt,
            "seed": n,
            "temperature": 1.0,
            "min_tokens": 30 + n,
            "max_tokens": 30 + n,
            "use_lora": n % 3 == 0,
        }

    alone = [text(server, **inputs(n)) for n in range(16)]
    with ThreadPoolExecutor(8) as pool:
        finals = list(pool.map(lambda n: list(events(server.url, inputs(n)))[-1][1], range(16)))
    for n, final in enumerate(finals):
        assert "".join(final["output"]) == alone[n]
        assert (final["metrics"]["seed"], final["metrics"]["output_token_count"]) == (n, 30 + n)
        assert ("as it is" if n % 2 else "chat template") in final["logs"] and final["logs"].count("\n") == 2
        assert f" completion_tokens={30 + n} " in final["logs"]


def test_prompts_stay_out_of_the_logs(server):
    reply = predict(server, prompt="my secret is swordfish", max_new_tokens=2)
    assert "swordfish" not in reply["logs"]
    url = "https://example.com/a.zip?sig=swordfish"
    for inputs in (
        {"messages": [{"role": "user", "content": {"text": "swordfish"}}]},
        {"lora": url},
        {"lora": url, "prompt_template": "{prompt}"},
    ):
        assert predict(server, **inputs)["status"] == "failed"
    pocket.eventually(lambda: server.log.read_text().count("lora='https://example.com/a.zip' is not loaded") == 2)
    assert "swordfish" not in server.log.read_text()


def test_a_web_page_can_neither_predict_nor_shut_the_server_down(server):
    for headers, flag in [({"Origin": "https://example.com"}, "--allow-origin"), ({"Host": "a.test"}, "--allow-host")]:
        for route in ("/shutdown", "/predictions"):
            with requests.Session() as browser:  # which would use a connection again, if it were kept open
                assert browser.get(f"{server.url}/health-check", timeout=60).headers["Connection"] == "close"
                reply = browser.post(server.url + route, data="a" * 2**20, headers=headers, timeout=60)
            assert reply.status_code == 403 and flag in reply.json()["error"]
    assert requests.get(f"{server.url}/health-check", headers={"Host": "mill.example:80"}, timeout=60).ok
    assert text(server, **GREEDY) == ANSWERS[HELLO]["base"]


def test_a_large_body_may_come_in_chunks(server):
    parts = [b'{"input": {"temperature": 0}', b" " * 200_000, b"}"]
    reply = requests.post(
        f"{server.url}/predictions", iter(parts), headers={"Content-Type": "application/json"}, timeout=60
    )
    assert "".join(reply.json()["output"]) == ANSWERS[HELLO]["base"]


def test_gguf_through_cog_weights(tmp_path):
    pytest.importorskip("llama_cpp")
    (tmp_path / "loras").mkdir()
    (tmp_path / "loras/pirate.gguf").symlink_to(POCKET / "gguf/lora-pirate.gguf")
    variables = {"COG_WEIGHTS": str(POCKET / "gguf"), "COGMILL_RUNTIME": "llamacpp"}
    with cog_server(log=tmp_path / "log", environment=os.environ | variables) as gguf:
        assert text(gguf, **GREEDY) == ANSWERS[HELLO]["base"]
        assert text(gguf, **GREEDY, lora="pirate") == ANSWERS[HELLO]["lora-pirate"]
        assert "needs the native runtime" in predict(gguf, replicate_weights="not fetched")["error"]
