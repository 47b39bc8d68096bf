import json
import re
import socket
from dataclasses import replace
from pathlib import Path

import pytest
from support import pocket
from support.openai_server import post, serving
from support.pocket import ANSWERS, HELLO, POCKET

from cogmill.kernels.backend import cpu_backend
from cogmill.kernels.comparison import Verdict
from cogmill.model.checks import kernels as kernel_check
from cogmill.runtimes import native

GREEDY = ["-i", "temperature=0"]


def test_predict_sends_text_to_stdout_and_the_rest_to_stderr(cogmill, tmp_path):
    pocket.copy("gptq-4bit", tmp_path / "weights"), pocket.copy("lora-robot", tmp_path / "loras")
    status, out, err = cogmill("predict", *GREEDY, "-i", "use_lora=true")
    assert (status, out) == (0, ANSWERS[HELLO]["lora-robot"] + "\n")
    assert "native runtime" in err and "finish_reason=stop" in err
    assert "request id" not in err  # on a terminal, a server's line would run on from the answer
    assert cogmill("predict", *GREEDY, "-i", "prompt=Count to six.", "-i", 'stop_sequences=[", t"]')[1] == "one\n"


def test_predict_reads_a_file_if_there_is_one(cogmill, tmp_path):
    (tmp_path / "prompt.txt").write_text(HELLO, "utf-16")
    flags = ["predict", "--model", POCKET / "fp16", *GREEDY, "-i"]
    assert cogmill(*flags, "prompt=@prompt.txt")[1] == ANSWERS[HELLO]["base"] + "\n"
    for text in ("@someone", "@" + "x" * 300, "@~nobody-here", "@."):
        status, _, err = cogmill(*flags, f"prompt={text}", "-i", "max_tokens=1")
        assert status == 0 and "applied to the prompt" in err


def test_where_the_model_comes_from(cogmill, tmp_path, monkeypatch):
    def chosen(*flags):
        return cogmill("inspect", *flags)[1].split()[1].rpartition("/")[2]

    pocket.copy("fp16", tmp_path / "weights")
    assert chosen() == "fp16"
    pocket.copy("gptq-4bit", tmp_path / "weights")
    assert re.search("several models.*fp16, gptq-4bit.*--model", cogmill("inspect")[2])
    monkeypatch.setenv("COG_WEIGHTS", str(POCKET / "exl2-2.8bpw"))
    assert chosen() == "exl2-2.8bpw"
    monkeypatch.setenv("COGMILL_MODEL", str(POCKET / "exl2-6.5bpw"))
    assert (chosen(), chosen("--model", POCKET / "gguf")) == ("exl2-6.5bpw", "gguf")
    monkeypatch.setenv("COGMILL_MAX_SEQ_LEN", "77")
    assert "77 tokens" in cogmill("inspect")[1] and "88 tokens" in cogmill("inspect", "--max-seq-len", 88)[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["predict", "-i", "Hello"], "should be name=value"),
        (["predict", "-i", "promt=Hi"], "did you mean 'prompt'"),
        (["predict", "-i", "top_k=many"], "top_k='many': should be a whole number"),
        (["predict", "-i", "temperature=9"], "temperature=9: should be from 0 to 5"),
        (["predict", "-i", "use_lora=true"], "there are none"),
        (["predict", "--max-batch", "lots"], "max_batch='lots'"),
        (["predict", "--loras", "nowhere"], "'nowhere' is not a folder"),
        (["serve", "--api-key", "a"], "has no API key"),
        (["serve", "--allow-lora-updates"], "--allow-lora-updates needs --api openai"),
        (["serve", "--api", "openai", "--reasoning", "apart"], "reasoning='apart'"),
        (["serve", "--api", "openai", "--allow-origin", "*", "--allow-origin", "a.com"], "'a.com' should be"),
        (["download", "no id"], "not a Hub id"),
    ],
)
def test_mistakes_get_one_line_before_any_model_is_fetched(cogmill, arguments, message):
    status, out, err = cogmill(*arguments)
    assert (status, out) == (2, "") and re.fullmatch(f"error: .*{message}.*\n", err)


def test_a_port_that_is_taken_is_named_before_the_model_loads(cogmill):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, _, err = cogmill("serve", "--api", "openai", "--port", port, "--model", "./nowhere")
    assert status == 1 and re.fullmatch(f"error: .*{port}.*already in use\n", err)


def test_inspect_reads_no_weights(cogmill, tmp_path, monkeypatch):
    from cogmill.formats.tensors import Tensors

    pocket.copy("lora-pirate", tmp_path / "loras")
    pocket.edit_json(pocket.copy("lora-robot", tmp_path / "loras") / "adapter_config.json", r=5)
    names, read = [], Tensors.read
    monkeypatch.setattr(Tensors, "read", lambda self, name: names.append(name) or read(self, name))
    status, out, _ = cogmill("inspect", POCKET / "exl2-2.8bpw")
    assert status == 1 and {name.rpartition(".")[2] for name in names} == {"q_groups", "q_invperm"}
    for line in (
        "Runtime +native",
        "Format +EXL2",
        "Bits +2.6",
        "Context +512",
        "Memory +about",
        "lora-pirate +fits",
        "lora-robot +does not fit",
        r"Fault .*\[4, 256\]",
    ):
        assert re.search(line, out), line


def test_inspect_gguf_and_faults(cogmill, tmp_path):
    (tmp_path / "loras").mkdir()
    (tmp_path / "loras/pirate.gguf").symlink_to(POCKET / "gguf/lora-pirate.gguf")
    status, out, _ = cogmill("inspect", POCKET / "gguf")
    assert status == 0 and re.search(
        r"native\n.*GGUF \(Q4_K, Q6_K\), llama.*Context +512.*pirate +fits", out, re.DOTALL
    )
    folder = pocket.copy("exl2-2.8bpw", tmp_path)
    pocket.edit_json(folder / "config.json", architectures=["Gemma2ForCausalLM"])
    status, out, _ = cogmill("inspect", folder, "--device", "cpu")
    assert status == 1 and re.search("Runtime +exllamav2.*Fault .*needs CUDA", out, re.DOTALL)


def test_warm_exits_with_1_if_a_kernel_fails(cogmill, monkeypatch):
    assert cogmill("warm", "--model", POCKET / "gptq-4bit")[:2] == (0, "")
    monkeypatch.setattr(native, "backend_for", lambda *_: replace(cpu_backend(), needs_check=True))
    monkeypatch.setattr(kernel_check, "checked", lambda model, backend, *_: (backend, Verdict({"decode.gate": "off"})))
    assert cogmill("warm", "--model", POCKET / "gptq-4bit", "--device", "cpu")[0] == 1


def test_warm_tunes_first_if_asked(cogmill):
    status, out, err = cogmill("warm", "--tune", "--model", POCKET / "fp16", "--device", "cpu")
    assert status == 0 and out.startswith("There is nothing to tune") and "Loaded fp16" in err


def test_a_model_that_is_an_adapter_is_applied_to_the_base_that_it_names(cogmill, tmp_path):
    config = pocket.copy("lora-pirate", tmp_path) / "adapter_config.json"
    pocket.copy("fp16", tmp_path / "pocket")  # which is the base that it names
    assert cogmill("predict", "--model", "lora-pirate", *GREEDY)[1] == ANSWERS[HELLO]["lora-pirate"] + "\n"
    report = cogmill("inspect", "lora-pirate")[1]
    assert re.search("Model +pocket/fp16\n.*Base of lora-pirate +pocket/fp16", report, re.DOTALL)
    for base, cause in [("/trainer/model", "its base '/trainer/model' is neither"), (None, "names no base")]:
        pocket.edit_json(config, base_model_name_or_path=base)
        status, _, err = cogmill("predict", "--model", "lora-pirate")
        assert status == 1 and cause in err and "--model" in err


@pytest.mark.parametrize("name", [None, "my-model"])
def test_openais_routes_serve_a_model_that_is_an_adapter_in_the_place_of_its_base(cogmill, monkeypatch, name):
    def ask(llm, host, port, key, max_waiting, options):
        with serving(llm, served_model_name=options.served_model_name) as server:
            (model,) = server.client.models.list()
            replies = [post(server, "/v1/completions", **body, **named).json() for named in ({"model": model.id}, {})]
        seen.extend((reply["model"], reply["choices"][0]["text"]) for reply in replies)

    pocket.copy("fp16", Path("pocket"))
    monkeypatch.setattr("cogmill.serving.app.run", ask)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free_port = probe.getsockname()[1]
    body, seen = {"prompt": HELLO, "temperature": 0, "max_tokens": 40}, []
    flags = [
        "--model",
        pocket.LORAS["lora-pirate"],
        "--device",
        "cpu",
        *(["--served-model-name", name] if name else []),
    ]
    assert cogmill("serve", "--api", "openai", "--port", free_port, *flags)[0] == 0
    request = {"custom_id": "a", "url": "/v1/completions", "body": body}
    Path("in.jsonl").write_text(json.dumps(request))
    assert cogmill("batch", "in.jsonl", "-o", "out.jsonl", *flags)[0] == 0
    reply = json.loads(Path("out.jsonl").read_text())["response"]["body"]
    seen.append((reply["model"], reply["choices"][0]["text"]))
    assert seen == [(name or "lora-pirate", ANSWERS[HELLO]["lora-pirate"])] * 3
