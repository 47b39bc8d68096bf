import json

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response
from support import pocket
from support.pocket import ANSWERS, HELLO, POCKET, STORY

CHAT = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": "Count to three."}], "temperature": 0}
NAMED = ["--served-model-name", "gpt-4o-mini"]


def line(custom_id, body=CHAT, url="/v1/chat/completions", **others):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body, **others})


def test_requests_are_answered_in_openais_shape(batch, tmp_path, llm):
    pocket.copy("lora-robot", tmp_path / "loras")
    lines = [
        line("chat"),
        line("many", {"prompt": [STORY, HELLO], "n": 2, "seed": 7}, "/v1/completions"),
        line("robot", {"model": "lora-robot", "prompt": HELLO, "temperature": 0, "max_tokens": 99}, "/v1/completions"),
        line("unseeded", {"prompt": STORY}, "/v1/completions"),
    ]
    status, records, _ = batch("in.jsonl", "\n".join(lines), *NAMED)
    assert status == 0 and [record["custom_id"] for record in records] == ["chat", "many", "robot", "unseeded"]
    assert {(record["response"]["status_code"], record["error"]) for record in records} == {(200, None)}
    assert len({record["id"] for record in records}) == 4
    bodies = [record["response"]["body"] for record in records]
    chat, (many, robot, _) = ChatCompletion.model_validate(bodies[0]), map(Completion.model_validate, bodies[1:])
    assert (chat.model, chat.choices[0].message.content) == ("gpt-4o-mini", "one, two, three.")
    want = llm.batch([STORY, HELLO], n=2, seed=7, max_new_tokens=16, temperature=1, top_k=0)
    assert [(choice.index, choice.text) for choice in many.choices] == list(enumerate(done.text for done in want))
    assert many.usage.prompt_tokens == want[0].prompt_tokens + want[2].prompt_tokens
    assert robot.choices[0].text == ANSWERS[HELLO]["lora-robot"]
    for flag in ("--cache-only", "--force"):
        again = batch("in.jsonl", "\n".join(lines), *NAMED, flag)[1]
        assert [record["response"]["body"]["choices"] for record in again] == [body["choices"] for body in bodies]


def test_a_response(batch):
    status, (record,), _ = batch("in.jsonl", line("a", {"input": "Count to three.", "temperature": 0}, "/v1/responses"))
    assert status == 0 and Response.model_validate(record["response"]["body"]).output_text == "one, two, three."


def test_a_bad_request_fails_alone(batch):
    lines = [
        ("{oops", 400, "not valid JSON"),
        (line("a", CHAT | {"model": "other"}), 404, "--served-model-name"),
        (line("a"), 400, "also that of line 2"),
        (line(None), 400, "custom_id=None"),
        (line("b", url="/v1/embeddings"), 400, "url='/v1/embeddings'"),
        (line("c", method="GET"), 400, "should be POST"),
        (line("d", CHAT | {"stream": True}), 400, "stream=true"),
        (line("e", CHAT | {"top_p": 7, "n": 3}), 400, "top_p=7"),
        (line("f", {"prompt": [[1], [5] * 600], "n": 2}, "/v1/completions"), 400, "600 tokens"),
        (line("g", seed=1), 400, "'seed' is not a known name"),
        ("[1]", 400, "should be an object"),
    ]
    status, (*failed, last), err = batch("in.jsonl", "\n".join([*(text for text, *_ in lines), line("z")]), *NAMED)
    assert status == 1 and last["response"]["body"]["choices"][0]["message"]["content"] == "one, two, three."
    for number, (record, (_, code, message)) in enumerate(zip(failed, lines, strict=True), 1):
        assert record["response"]["status_code"] == code and f"line {number}: " in err
        assert message in record["error"]["message"] == record["response"]["body"]["error"]["message"]


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (line("a"), ["-o", "out.jsonl", "-i", "top_k=1"], "-i and -n do not apply"),
        (line("a"), ["-o", "out.jsonl", "-n", 2], "-i and -n do not apply"),
        (line("a"), ["-o", "out.csv"], "should end in .jsonl"),
        (line("a", prompt="a row with columns of those names"), ["-o", "out.jsonl", *NAMED], "apply only to"),
    ],
)
def test_flags_that_do_not_apply_are_refused(cogmill, tmp_path, content, flags, message):
    (tmp_path / "in.jsonl").write_text(content)
    status, _, err = cogmill("batch", "in.jsonl", "--model", POCKET / "gptq-4bit", *flags)
    assert status == 2 and message in err
