import logging
import random
import zipfile
from contextlib import suppress

import pytest
from support.file_server import contents, tar, zipped
from support.pocket import ANSWERS, GREEDY, HELLO, POCKET

from cogmill import LLM, ModelError
from cogmill.formats.sources import archive
from cogmill.formats.sources.locate import is_adapter, locate_adapter, locate_model
from cogmill.options import LoadOptions, options_from_environment


def answer(model=None, lora=None, **options):
    with LLM(model, device="cpu", **options) as llm:
        return llm.generate(HELLO, **GREEDY, lora=lora).text


def flipped(data, at, bit=0):
    return data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]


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


def bad_archives(outside):
    small = {"a": random.Random(0).randbytes(1024), "b": b"x"}
    link = zipfile.ZipInfo("door")
    link.external_attr = 0o120777 << 16
    return {
        "up": tar({"../../escaped": b"x"}),
        "absolute": tar({str(outside / "escaped"): b"x"}),
        "link": tar({"door": str(outside), "door/escaped": b"x"}),
        "cut in a member": tar(small)[:1000],
        "cut between members": tar(small)[:1536],
        "cut in a header": tar(small)[:1600],
        "a damaged header": flipped(tar(small), 1536),
        "a header of zeros": tar(small)[:1536] + bytes(512) + tar(small)[2048:],
        "a flipped bit under gzip": flipped(tar(small, "w:gz"), 600),
        "gzip's checksum cut off": tar(small, "w:gz")[:-6],
        "a flipped bit in a zip": flipped(zipped(small), 600),
        "a zip cut short": zipped(small)[:-30],
        "up, in a zip": zipped({"..\\..\\escaped": b"x"}),
        "link, in a zip": zipped({link: str(outside)}),
        "not an archive": b"<html>",
        "empty": b"",
    }


def test_a_bad_archive_leaves_nothing(server, tmp_path):
    for kind, data in bad_archives(tmp_path).items():
        server.files["/m.tar"] = data
        (tmp_path / "m.tar").write_bytes(data)
        for model in (f"{server.url}/m.tar", tmp_path / "m.tar"):
            with pytest.raises(ModelError, match=r"/m\.tar( could not be unpacked|: .* is not a plain file)"):
                LLM(model)
            assert {path.suffix for path in (tmp_path / "cache/cogmill/archives").iterdir()} == {".lock"}, kind
    assert not list(tmp_path.rglob("escaped"))
    with pytest.raises(ModelError, match="answered HTTP 404"):
        LLM(f"{server.url}/missing.tar")


@pytest.mark.parametrize("mode", ["w:gz", "w:bz2", "w:xz", "zip"])
def test_no_flipped_bit_changes_what_is_unpacked(tmp_path, mode):
    rng = random.Random(mode)
    members = {"a": rng.randbytes(200), "b": b"text " * 50}
    data, accepted = zipped(members) if mode == "zip" else tar(members, mode), 0
    for at in range(len(data)):
        (file := tmp_path / str(at)).write_bytes(flipped(data, at, rng.randrange(8)))
        with suppress(ModelError):
            folder = archive.unpacked(file, str(tmp_path / "cache"))
            assert {path.name: path.read_bytes() for path in folder.iterdir()} == members, at
            accepted += 1
    assert accepted < len(data) / 3


@pytest.mark.parametrize("where", ["file", "url"])
@pytest.mark.parametrize("suffix", [".tar", ".tar.gz", ".zip", ""])
def test_models_and_adapters_in_archives(server, tmp_path, where, suffix):
    def packed(name):
        members = {f"{name}/{file}": data for file, data in contents(name).items()}
        if suffix == ".zip":  # as the Finder makes it
            data = zipped({f"{name}/": b"", **members, f"__MACOSX/{name}/._config.json": b"x"})
        else:
            data = tar(members, "w:gz" if suffix == ".tar.gz" else "w")
        server.files[f"/{name}{suffix}"] = data
        (tmp_path / f"{name}{suffix}").write_bytes(data)
        return f"{server.url if where == 'url' else tmp_path}/{name}{suffix}"

    with LLM(packed("gptq-4bit"), loras={"robot": packed("lora-robot")}, device="cpu") as llm:
        assert llm.name == "gptq-4bit"
        assert llm.generate(HELLO, **GREEDY, lora="robot").text == ANSWERS[HELLO]["lora-robot"]


def test_an_adapter_is_found_among_what_a_trainer_leaves(server):
    files = {f"out/{name}": data for name, data in contents("lora-robot").items()}
    files |= {f"out/checkpoint-9/{name}": data for name, data in contents("lora-pirate").items()}
    server.files["/one.zip"] = zipped(files | {"README.md": b"x"})
    server.files["/two.zip"] = zipped(files | {"other/adapter_config.json": b"{}"})
    assert locate_adapter(f"{server.url}/one.zip", LoadOptions()).name == "out"
    with pytest.raises(ModelError, match=r"two.zip holds several adapters, in \['other', 'out'\]"):
        locate_adapter(f"{server.url}/two.zip?sig=x", LoadOptions())


def test_a_local_archive_is_unpacked_again_only_when_it_changes(tmp_path):
    (file := tmp_path / "a.zip").write_bytes(zipped({"a": b"1"}))
    (archive.unpacked(file, str(tmp_path)) / "a").write_bytes(b"seen")
    assert (archive.unpacked(file, str(tmp_path)) / "a").read_bytes() == b"seen"
    file.write_bytes(zipped({"a": b"22"}))
    assert (archive.unpacked(file, str(tmp_path)) / "a").read_bytes() == b"22"


def test_a_pytorch_pickle_is_not_taken_for_an_archive(server):
    pickle = POCKET / "lora-robot/adapter_model.bin"
    assert zipfile.is_zipfile(pickle)
    assert answer(POCKET / "gptq-4bit", "robot", loras={"robot": pickle}) == ANSWERS[HELLO]["lora-robot"]
    server.files["/a.bin"] = pickle.read_bytes()
    with pytest.raises(ModelError, match="is a PyTorch file, not an archive"):
        LLM(f"{server.url}/a.bin")


def test_a_renewed_signature_is_the_same_archive_and_another_query_is_not(server):
    def same(first, second):
        return archive.fetch(f"{server.url}/a?{first}", None) == archive.fetch(f"{server.url}/a?{second}", None)

    server.files["/a"] = tar({"a": b"x"})
    sas = "sp=r{0}&st=2026-01-0{0}&se=2026-02-0{0}&spr=https&sv=202{0}-11-02&sr=b&skt={0}&ske={0}&sig={0}"
    assert same(sas.format(1), sas.format(2)) and len(server.sent) == 1
    assert not same(sas.format(1) + "&versionid=1", sas.format(1) + "&versionid=2")
    assert not same("st=1", "st=2") and not same("tokenizer=a", "tokenizer=b")


def test_retry_after_is_obeyed(server, waits):
    server.files["/a"], server.busy = tar({"a": b"x"}), ["3600", "7"]
    with pytest.raises(ModelError, match="asks for a wait of 3,600 s"):
        archive.fetch(f"{server.url}/a", None)
    assert (archive.fetch(f"{server.url}/a", None) / "a").exists() and waits == [7]


@pytest.mark.parametrize(
    "name", ["s3://bucket/a.zip?sig=secret", "http://[a/a.zip?sig=secret", "a" * 300, f"a/{'a' * 300}", "~no one/a"]
)
@pytest.mark.parametrize("locate", [locate_model, locate_adapter, is_adapter])
def test_a_name_that_can_be_nothing_is_refused_without_its_query(locate, name):
    with pytest.raises(ModelError) as refusal:
        locate(name, LoadOptions(local_files_only=True))
    assert "secret" not in str(refusal.value)
