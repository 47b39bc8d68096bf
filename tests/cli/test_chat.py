import io
import re
import shutil

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from support import pocket, tool_models
from support.pocket import ANSWERS, HELLO, POCKET

from cogmill import LLM
from cogmill.cli.chat import Chat
from cogmill.inputs import schema
from cogmill.serving.predict import Predictor
from cogmill.stream import Stream

PROPERTIES = schema.input_properties(Predictor.predict)
QUESTION, SAID = "Hello, who are you?", {name: text.lstrip() for name, text in ANSWERS[HELLO].items()}


@pytest.fixture
def chat(cogmill, tmp_path, monkeypatch):
    """Pipes the lines in, with lora-pirate in loras/."""
    pocket.copy("lora-pirate", tmp_path / "loras")

    def run(*lines, flags=(), terminal=False):
        saved = "".join(f"{line}\r\n" for line in lines).encode("utf-8-sig")  # as Windows saves a file
        monkeypatch.setattr("sys.stdin", stdin := io.TextIOWrapper(io.BytesIO(saved)))
        stdin.isatty = lambda: terminal
        return cogmill("chat", "--model", POCKET / "gptq-4bit", "--device", "cpu", "-i", "temperature=0", *flags)

    return run


@pytest.fixture
def prompts(monkeypatch):
    """The contents of the messages of each request."""
    seen, prepare = [], LLM.prepare

    def noting(llm, prompt, params):
        seen.append([message["content"] for message in prompt])
        return prepare(llm, prompt, params)

    monkeypatch.setattr(LLM, "prepare", noting)
    return seen


def test_adapters_change_with_no_reload_and_stdout_has_only_the_answers(chat):
    robot = f"/lora {POCKET / 'lora-robot'}"
    lines = [QUESTION, "", "/reset", robot, QUESTION, "/reset", "/lora off", QUESTION, "/exit", QUESTION]
    status, out, err = chat(*lines, flags=["-i", "use_lora=true"])
    assert (status, out.splitlines()) == (0, [SAID["lora-pirate"], SAID["lora-robot"], SAID["base"]])
    assert (
        err.count("Loaded gptq-4bit") == 1 and len(re.findall(r"\d+ tokens, [\d.]+ tokens/s, seed \d+, stop", err)) == 3
    )


def test_an_adapter_from_a_folder_of_the_same_name_replaces_nothing(chat, tmp_path):
    first = shutil.copytree(POCKET / "lora-pirate", tmp_path / "v1/run")
    second = shutil.copytree(POCKET / "lora-robot", tmp_path / "v2/run")
    lines = [f"/lora {first}", f"/lora {second}", f"/lora {second}", QUESTION, "/reset", "/lora run", QUESTION]
    status, out, err = chat(*lines)
    assert (status, out.splitlines()) == (0, [SAID["lora-robot"], SAID["lora-pirate"]])
    assert "Adapter: run-2." in err and "run-3" not in err


def test_a_model_that_is_an_adapter_answers_under_its_own_name(chat, tmp_path):
    pocket.copy("fp16", tmp_path / "pocket")  # which is the base that it names
    status, out, err = chat("/lora", QUESTION, flags=["--model", pocket.LORAS["lora-robot"]])
    assert (status, out) == (0, SAID["lora-robot"] + "\n") and "Adapter: lora-robot." in err


def test_the_conversation_goes_on_from_the_inputs(chat, prompts):
    flags = ["-i", 'messages=[{"role": "user", "content": "a"}]', "-i", "system_prompt=S", "-i", "max_new_tokens=2"]
    status, _, err = chat("/set max_tokens=1", "/set system_prompt=T", " /reset", flags=flags)
    assert status == 0 and re.findall(r"^(\d+) tokens", err, re.MULTILINE) == ["2", "1"]
    assert prompts[0] == ["S", "a"] and [*prompts[1][:2], *prompts[1][3:]] == ["T", "a", " /reset"]


def test_compare_answers_the_last_turn_twice_under_its_seed_and_keeps_neither(chat, prompts, llm):
    lines = ["/set temperature=1.5", "/set max_tokens=12", "/lora lora-pirate", "/compare", "More."]
    status, out, err = chat(*lines[:3], QUESTION, *lines[3:])
    seed = int(re.search(r"seed (\d+)", err)[1])
    messages, settings = [{"role": "user", "content": QUESTION}], {"seed": seed, "temperature": 1.5, "max_tokens": 12}
    pirate, base = (llm.generate(messages, lora=lora, **settings).text for lora in ("lora-pirate", None))
    assert status == 0 and out.startswith(f"{pirate}\nWith lora-pirate:\n{pirate}\nWith no adapter:\n{base}\n")
    assert prompts[3] == [QUESTION, pirate, "More."]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("/lora parrot", "parrot does not exist"),
        ("/set temperature=9", "from 0 to 5"),
        ("/set lora=x", "/lora chooses"),
        ("/compare", "none yet"),
        ("/rest", "not a command"),
    ],
)
def test_a_mistake_ends_a_piped_chat(chat, line, message):
    status, out, err = chat(line, QUESTION)
    assert status > 0 and out == "" and message in err


def test_a_terminal_takes_a_paste_whole_and_outlasts_mistakes_and_ctrl_c(chat, prompts, monkeypatch):
    read, calls = Stream.__next__, []

    def interrupted_once(stream):
        calls.append(stream)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return read(stream)

    monkeypatch.setattr(Stream, "__next__", interrupted_once)
    with create_pipe_input() as keys, create_app_session(input=keys):
        keys.send_text(f"/oops\rdropped\x03{QUESTION}\r\x1b[200~two\nlines\x1b[201~\r\x04")
        status, out, err = chat(terminal=True)
    begun = out.splitlines()[0]
    assert status == 0 and "'/oops' is not a command" in err and ", stopped" in err
    assert begun != SAID["base"] and SAID["base"].startswith(begun)
    assert prompts == [[QUESTION], [QUESTION, begun, "two\nlines"]]


def test_thoughts_are_dimmed_and_stay_out_of_stdout(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr", terminal := io.StringIO())
    terminal.isatty = lambda: True
    folder = tool_models.folder("hermes", tmp_path)
    with LLM(folder, device="cpu") as llm, tool_models.saying(llm, "<think>Z</think>Yes."):
        Chat(llm, schema.parse_inputs([], PROPERTIES), PROPERTIES).take("Hi")
    assert capsys.readouterr().out == "Yes.\n" and "\x1b[2mZ\x1b[0m" in terminal.getvalue()
