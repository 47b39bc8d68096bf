import io
import logging
import tarfile

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_api
from support.file_server import file_server
from support.pocket import ANSWERS, GREEDY, HELLO, POCKET

from cogmill import LLM, ModelError
from cogmill.commands import download, inspect
from cogmill.formats.sources import archive, hub
from cogmill.options import LoadOptions, options_from_environment


def contents(name):
    return {path.name: path.read_bytes() for path in (POCKET / name).iterdir()}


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
        monkeypatch.setattr(hub, "_PAUSES", (0, 0))
        monkeypatch.setattr(archive, "_PAUSES", (0, 0))
        monkeypatch.chdir(tmp_path)
        assert huggingface_hub.hf_hub_url("a/b", "c").startswith(running.url)
        yield running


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


def test_a_variant_on_a_branch(server):
    with LLM("test/pocket", revision="exl2") as first, LLM("test/pocket@exl2") as second:
        assert first.files.weights == second.files.weights and first.files.weights[0].name == "output.safetensors"


def test_a_dropped_connection_is_tried_again(server):
    server.cuts = [400_000]
    assert answer("test/pocket") == ANSWERS[HELLO]["base"]
    assert [name for name, _ in server.sent].count("model.safetensors") == 2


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
        download.run("test/pocket", None, None, lora=False)
    assert "model" not in options_from_environment()
    server.cuts = []
    assert download.run("test/pocket", None, None, lora=False).resolve() == tmp_path / "weights/pocket"
    assert download.run("test/pirate", None, None, lora=True).resolve() == tmp_path / "loras/pirate"
    assert answer(lora="pirate", **options_from_environment()) == ANSWERS[HELLO]["lora-pirate"]
    server.sent.clear()
    download.run("test/pocket", None, None, lora=False)
    assert server.sent == []


def test_inspect_fetches_headers_only(server, tmp_path):
    report = inspect.run(LoadOptions(model="test/pocket"))
    assert report.faults == [] and report.facts["Format"].startswith("GPTQ")
    assert not list(tmp_path.rglob("*.safetensors"))


def tar(members, mode="w"):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode=mode) as out:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            out.addfile(member, io.BytesIO(content))
    return data.getvalue()


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_an_archive_resumes_and_is_kept(server, monkeypatch, caplog, mode):
    caplog.set_level(logging.INFO)
    server.files["/m.tar"] = tar({f"inner/{name}": data for name, data in contents("gptq-4bit").items()}, mode)
    monkeypatch.setenv("COG_WEIGHTS", f"{server.url}/m.tar?X-Amz-Signature=swordfish")
    server.cuts = [300_000, 0, 0, 0]
    with pytest.raises(ModelError, match="run again to resume") as failure:
        LLM(**options_from_environment())
    server.cuts = [300_000]
    assert answer(**options_from_environment()) == ANSWERS[HELLO]["base"]
    assert [start for _, start in server.sent[-2:]] == [2**18, 2**19]
    assert "swordfish" not in caplog.text + str(failure.value)
    server.sent.clear()
    assert answer(f"{server.url}/m.tar?X-Amz-Signature=renewed") == ANSWERS[HELLO]["base"] and server.sent == []


def test_an_archive_that_changed_midway_starts_again(server):
    server.files["/m.tar"], server.cuts = tar(contents("fp16")), [300_000, 0, 0, 0]
    with pytest.raises(ModelError):
        LLM(f"{server.url}/m.tar")
    server.files["/m.tar"] = tar(contents("gptq-4bit"))
    assert answer(f"{server.url}/m.tar") == ANSWERS[HELLO]["base"]


@pytest.mark.parametrize("kind", ["up", "absolute", "link", "cut short", "not a tar", "missing"])
def test_a_bad_archive_leaves_nothing(server, tmp_path, kind):
    archives = {
        "up": tar({"../../escaped": b"x"}),
        "absolute": tar({str(tmp_path / "escaped"): b"x"}),
        "link": tar({"door": str(tmp_path), "door/escaped": b"x"}),
        "cut short": tar(contents("gptq-4bit"))[:600_000],
        "not a tar": b"<html>",
    }
    server.files = {"/m.tar": archives[kind]} if kind in archives else {}
    with pytest.raises(ModelError, match=r"/m\.tar"):
        LLM(f"{server.url}/m.tar")
    assert not list(tmp_path.rglob("escaped")) and not [
        p for p in (tmp_path / "cache/cogmill/archives").iterdir() if p.is_dir()
    ]
