import io
import logging
import sys
from email.utils import formatdate
from pathlib import Path
from time import time

import huggingface_hub
import pytest
from support import pocket
from support.file_server import commit_of, contents, file_server
from support.pocket import ANSWERS, GREEDY, HELLO

from cogmill import LLM, ModelError
from cogmill.cli import inspection
from cogmill.options import LoadOptions, options_from_environment
from cogmill.sources.hub import Repository
from cogmill.sources.project import download
from cogmill.sources.retry import asked_wait


def answer(model=None, lora=None, **options):
    with LLM(model, device="cpu", **options) as llm:
        return llm.generate(HELLO, **GREEDY, lora=lora).text


def test_a_hub_id_downloads_once_and_only_what_is_used(server, caplog):
    caplog.set_level(logging.DEBUG)
    loras = {"pirate": "test/pirate"}
    assert answer("test/pocket", "pirate", loras=loras) == ANSWERS[HELLO]["lora-pirate"]
    assert "pytorch_model.bin" not in dict(server.sent) and "swordfish" not in caplog.text
    server.sent.clear()
    for offline in (False, True):
        assert answer("test/pocket", "pirate", loras=loras, local_files_only=offline) == ANSWERS[HELLO]["lora-pirate"]
    assert server.sent == []


@pytest.mark.parametrize("terminal", [False, True])
def test_only_weights_that_are_fetched_have_a_bar_and_only_on_a_terminal(server, monkeypatch, terminal):
    def shown():
        monkeypatch.setattr("sys.stderr", stderr := io.StringIO())
        stderr.isatty = lambda: terminal
        Repository("test/pocket").model(None)
        return stderr.getvalue()

    monkeypatch.setattr(sys.modules["huggingface_hub.utils.tqdm"], "progress_bar_states", {})
    assert ("%|" in shown()) == terminal
    assert shown() == ""


def test_the_template_for_tools_comes_from_its_subfolder(server):
    wanted = "additional_chat_templates/tool_use.jinja"
    server.repositories["test/pocket"]["main"] |= {wanted: b"x", "other/config.json": b"{}"}
    folder, _ = Repository("test/pocket").model(None)
    assert (folder / wanted).read_bytes() == b"x" and not (folder / "other").exists()


def test_a_variant_on_a_branch(server):
    with LLM("test/pocket", revision="exl2") as first, LLM("test/pocket@exl2") as second:
        assert first.files.weights == second.files.weights and first.files.weights[0].name == "output.safetensors"


QUANTIZED = ["m-Q4_K.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m.IQ4_XS.gguf", "m-BF16.gguf", "m-f16.gguf"]
QUANTIZED += ["mmproj-f16.gguf", "m-Q5_0-imat.gguf", "Q8_0/m-00001-of-00002.gguf", "Q8_0/m-00002-of-00002.gguf"]


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        *((tag, [f"m-{tag}.gguf"]) for tag in ("Q4_K", "Q4_K_M", "UD-Q4_K_M", "BF16")),
        ("iq4_xs", ["m.IQ4_XS.gguf"]),
        ("F16", ["m-f16.gguf"]),
        ("Q5_0", ["m-Q5_0-imat.gguf"]),
        ("Q8_0", QUANTIZED[-2:]),
    ],
)
def test_a_quantizations_name_picks_its_gguf_file(server, tag, files):
    server.repositories["test/pocket"]["main"] |= {name: name.encode() for name in QUANTIZED}
    assert Repository(f"test/pocket:{tag}").model(None)[1] == files
    assert {name for name, _ in server.sent if name.endswith((".gguf", ".safetensors"))} == {*files}


def test_a_gguf_file_loads_by_its_quantization_and_a_missing_one_lists_the_rest(server, tmp_path, monkeypatch):
    file = pocket.POCKET / "gguf/pocket-Q4_K_M.gguf"
    server.repositories["test/pocket"]["main"] |= {"m-Q8_0.gguf": file.read_bytes(), "m-Q2_K.gguf": b""}
    with LLM("test/pocket:q8_0", device="cpu") as llm:
        assert llm.name == "test/pocket:q8_0" and llm.generate(HELLO, **GREEDY).text == ANSWERS[HELLO]["base"]
    with pytest.raises(ModelError, match=r"no GGUF file in 'Q4_0'\. Its GGUF files are: m-Q2_K, m-Q8_0"):
        LLM("test/pocket:Q4_0")
    monkeypatch.chdir(tmp_path)
    assert (download("test/pocket:Q8_0", None, None, lora=False) / "m-Q8_0.gguf").exists()


def test_a_dropped_connection_is_tried_again(server):
    server.cuts = [400_000]
    assert answer("test/pocket") == ANSWERS[HELLO]["base"]
    assert [name for name, _ in server.sent].count("model.safetensors") == 2


def test_part_of_a_download_does_not_pass_for_the_whole_when_a_listing_fails(server):
    files = server.repositories["test/pocket"]["main"]
    huggingface_hub.hf_hub_download("test/pocket", "config.json")
    server.routes[f"/api/models/test/pocket/tree/{commit_of(files)}"] = lambda handler: handler.reply(404)
    folder, shards = Repository("test/pocket").model(None)
    assert all((folder / name).read_bytes() == files[name] for name in ("chat_template.jinja", *shards))


def test_earlier_downloads_serve_while_the_hub_is_down(server, monkeypatch):
    answer("test/pocket")
    server.shutdown(), server.server_close()
    assert answer("test/pocket") == ANSWERS[HELLO]["base"]
    with pytest.raises(ModelError, match="test/two is not wholly among the downloads"):
        LLM("test/two")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("test/gated", "is gated: accept its terms.*HF_TOKEN"),
        ("test/missing", "neither a path here nor a repository.*HF_TOKEN"),
        ("test/pocket@nope", "no branch, tag or commit 'nope'"),
        ("test/two", "several models.*model_file"),
    ],
)
def test_what_to_do_is_said_before_any_weights_are_fetched(server, name, message):
    with pytest.raises(ModelError, match=message):
        LLM(name)
    assert not [name for name, _ in server.sent if name.endswith(".safetensors")]


def test_download_appears_only_when_whole(server, tmp_path, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    server.cuts = [0] * 200
    with pytest.raises(ModelError, match="could not be downloaded"):
        download("test/pocket", None, None, lora=False)
    assert "model" not in options_from_environment()
    server.cuts = []
    assert download("test/pocket", None, None, lora=False).resolve() == tmp_path / "weights/pocket"
    assert download("test/pirate", None, None, lora=True).resolve() == tmp_path / "loras/pirate"
    assert answer(lora="pirate", **options_from_environment()) == ANSWERS[HELLO]["lora-pirate"]
    server.sent.clear()
    download("test/pocket", None, None, lora=False)
    assert server.sent == []


def test_inspect_fetches_headers_only(server, tmp_path):
    report = inspection.run(LoadOptions(model="test/pocket"))
    assert report.faults == [] and report.facts["Format"].startswith("GPTQ")
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_private_model_loads_from_the_cache_with_no_token(server, monkeypatch, waits):
    server.private = {"test/pocket", "test/pirate", "test/two"}
    loras = {"pirate": "test/pirate"}
    answer("test/pocket", loras=loras)
    monkeypatch.delenv("HF_TOKEN")
    assert answer("test/pocket", "pirate", loras=loras) == ANSWERS[HELLO]["lora-pirate"]
    with pytest.raises(ModelError, match="if it is private, set HF_TOKEN"):
        LLM("test/two")
    assert waits == []


def test_the_cached_revision_moves_only_with_its_weights(server, monkeypatch):
    def cached_bytes(**options):
        with LLM("test/pocket", device="cpu", **options) as llm:
            return llm.files.weights[0].read_bytes()

    old, new = cached_bytes(), contents("fp16")
    server.repositories["test/pocket"]["main"] = new
    assert inspection.run(LoadOptions(model="test/pocket")).facts["Format"].startswith("unquantized")
    assert cached_bytes(local_files_only=True) == old

    server.cuts = [0] * 200  # the new weights cannot be had
    with monkeypatch.context() as patch:
        patch.setattr("time.sleep", lambda seconds: None)
        assert cached_bytes() == cached_bytes(local_files_only=True) == old
    server.cuts = []
    assert cached_bytes() == cached_bytes(local_files_only=True) == new["model.safetensors"]


def test_retry_after_is_obeyed(server, waits):
    server.busy = ["7", formatdate(time() + 200, usegmt=True)]
    assert answer("test/pocket") == ANSWERS[HELLO]["base"]
    assert len(waits) == 2 and waits[0] == 7 and 7 < waits[1] <= 200
    waits.clear()
    server.busy = ["200"]  # an earlier download is better than a long wait
    assert answer("test/pocket") == ANSWERS[HELLO]["base"]
    server.busy = ["3600"]
    with pytest.raises(ModelError, match="HTTP 429, too many requests, and the server asks for a wait of 3,600 s"):
        LLM("test/two")
    assert waits == []


def test_the_hubs_rate_limit_is_read(server, waits, caplog):
    server.busy = [{"RateLimit": '"api";r=0;t=20'}]
    assert answer("test/pocket") == ANSWERS[HELLO]["base"] and waits == [20]
    server.busy = [{"RateLimit": '"api";r=0;t=2'}]  # the last known commit serves at once
    assert answer("test/pocket") == ANSWERS[HELLO]["base"] and waits == [20]
    assert "too many requests" in caplog.text and "Using an earlier download" in caplog.text


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({"RateLimit": '"resolvers"; r=0; t=20', "Retry-After": "5"}, 20),
        ({"RateLimit": '"api";r=499;t=20'}, 0),
        *(({"RateLimit": f'"api";r=0;t={text}', "Retry-After": text}, 0) for text in ("", "-1", "soon", "9" * 5000)),
        ({"Retry-After": "Mon, 05 Jan 1998 10:00:00 GMT"}, 0),
    ],
)
def test_the_wait_that_a_reply_asks_for(headers, wait):
    assert asked_wait(headers) == wait


def test_the_librarys_warnings_hold_no_signature(server, caplog, monkeypatch):
    files = server.repositories["test/pocket"]["main"]
    weights, commit = files["model.safetensors"], commit_of(files)
    linked = {"X-Repo-Commit": commit, "X-Linked-Etag": '"abc"', "X-Linked-Size": str(len(weights))}
    with file_server() as cdn:
        cdn.files["/blob"], cdn.cuts = weights, [400_000]
        linked["Location"] = f"{cdn.url}/blob?Signature=swordfish"
        server.routes[f"/test/pocket/resolve/{commit}/model.safetensors"] = lambda handler: handler.reply(
            302, b"", linked
        )
        monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
        Repository("test/pocket").model(None)
    assert f"{cdn.url}/blob" in caplog.text and "swordfish" not in caplog.text


def test_download_follows_the_branch_but_spares_a_folder_that_was_changed(server, caplog):
    def files():
        folder = download("test/pirate", None, None, lora=True)
        assert list(folder.parent.iterdir()) == [folder]
        return {path.name: path.read_bytes() for path in folder.glob("adapter*")}

    pirate, robot = contents("lora-pirate"), contents("lora-robot")
    assert files() == pirate
    server.repositories["test/pirate"]["main"], server.busy = robot, ["0"]
    assert files() == pirate and "Using an earlier download" in caplog.text
    assert files() == robot
    Path("loras/pirate/notes.txt").write_text("mine")
    server.repositories["test/pirate"]["main"] = pirate
    assert files() == robot and "may hold changes of yours" in caplog.text


@pytest.mark.parametrize("tokenizer", ["its own", "the root's"])
@pytest.mark.parametrize("way", ["hub", "folder", "download"])
def test_weights_in_a_subfolder_take_the_config_beside_them(server, tmp_path, way, tokenizer):
    inner = pocket.copy("fp16", tmp_path / "repository")
    pocket.edit_json(inner / "config.json", max_position_embeddings=300, rope_parameters={"rope_theta": 500.0})
    with LLM(inner, device="cpu") as llm:
        want = llm.logits(llm.tokenize(HELLO))
    for name, data in contents("gptq-4bit").items():
        (inner.parent / name).write_bytes(data)
    for file in (inner if tokenizer == "the root's" else inner.parent).glob("tokenizer*"):
        file.unlink()
    files = filter(Path.is_file, inner.parent.rglob("*"))
    server.repositories["test/nested"] = {"main": {str(f.relative_to(inner.parent)): f.read_bytes() for f in files}}

    options = {"model": inner.parent if way == "folder" else "test/nested", "model_file": "fp16/model.safetensors"}
    if way == "download":
        options = {"model": download("test/nested", None, options["model_file"], lora=False)}
        assert download("test/nested", None, "model.safetensors", lora=False) != options["model"]
    assert inspection.run(LoadOptions(**options)).facts["Context"].startswith("300 ")
    for offline in (False, True):
        with LLM(**options, device="cpu", local_files_only=offline) as llm:
            assert llm.context_length == 300 and llm.logits(llm.tokenize(HELLO)).equal(want)


def test_weights_alone_in_a_subfolder_take_the_roots_config(server):
    files = contents("gptq-4bit")
    files["weights/model.safetensors"] = files.pop("model.safetensors")
    server.repositories["test/nested"] = {"main": files}
    assert answer("test/nested") == answer("test/nested", local_files_only=True) == ANSWERS[HELLO]["base"]
