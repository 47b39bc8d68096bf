import json
import logging
import random
import traceback
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from support.file_server import contents, plain, redirect, silent, tar, zipped
from support.pocket import ANSWERS, GREEDY, HELLO, POCKET

from cogmill import LLM, InputError, ModelError
from cogmill.batch.columns import BARE
from cogmill.batch.rows import RowFile
from cogmill.cli import batch_rows
from cogmill.options import LoadOptions, options_from_environment
from cogmill.sources import archive
from cogmill.sources.locate import is_adapter, locate_adapter, locate_model
from cogmill.sources.project import download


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
    server.cuts = [300_000, 0]
    with pytest.raises(ModelError, match="run again to resume") as failure:
        LLM(**options_from_environment())
    server.cuts = [300_000]
    assert answer(**options_from_environment()) == ANSWERS[HELLO]["base"]
    assert [start for _, start in server.sent[-2:]] == pytest.approx([2**18, 2**19], abs=3)
    assert "swordfish" not in caplog.text + str(failure.value)
    server.sent.clear()
    assert answer(f"{server.url}/m.tar?X-Amz-Signature=renewed") == ANSWERS[HELLO]["base"] and server.sent == []


def test_an_archive_that_changed_midway_starts_again(server):
    server.files["/m.tar"], server.cuts = tar(contents("fp16")), [300_000, 0]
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


def fetched(url, **options):
    return (archive.fetch(url, None, **options) / "a").read_bytes()


SIGNED = {
    "S3": "X-Amz-Algorithm=A&X-Amz-Credential={0}&X-Amz-Date={0}&X-Amz-Expires={0}&X-Amz-Security-Token={0}"
    "&X-Amz-SignedHeaders=host&X-Amz-Signature={0}",
    "S3, older": "AWSAccessKeyId={0}&Expires={0}&Signature={0}",
    "Google": "X-Goog-Algorithm=A&X-Goog-Credential={0}&X-Goog-Date={0}&X-Goog-Expires={0}&x-goog-signature={0}",
    "Google, older": "GoogleAccessId={0}&Expires={0}&Signature={0}",
    "CloudFront": "Policy={0}&Signature={0}&Key-Pair-Id={0}",
    "Azure": "sp=r{0}&st={0}&se={0}&spr=https&sv=202{0}-11-02&sr=b&skt={0}&ske={0}&sig={0}",
}


@pytest.mark.parametrize("query", SIGNED.values(), ids=SIGNED)
def test_a_renewed_signature_names_the_same_archive(server, query):
    server.files["/a"] = tar({"a": b"x"})
    fetched(f"{server.url}/a?versionId=1&{query.format(1)}")
    assert fetched(f"{server.url}/a?versionId=1&{query.format(2)}", offline=True) == b"x"
    with pytest.raises(ModelError, match="not among the downloads"):
        fetched(f"{server.url}/a?versionId=2&{query.format(1)}", offline=True)


@pytest.mark.parametrize(
    "url",
    [
        *(f"http://HOST/a?{name}=N" for name in ("token", "policy_id", "policy", "expires", "sig", "signature", "st")),
        *("http://HOST/a?x-amz-meta-id=N", "http://HOST/a?X-Amz-Signature=s&token=N", "http://HOST/a?N"),
        "http://userN:password@HOST/a",
    ],
)
def test_whatever_else_differs_names_another_archive(server, url):
    """Only an ETag that is the same for both, or a server that is away, would let a shared copy show."""
    urls = [url.replace("N", n).replace("HOST", f"127.0.0.1:{server.server_port}") for n in "12"]
    for own in urls:
        server.routes["/a"] = plain(tar({"a": own.encode()}), ETag='"1"')
        assert fetched(own) == own.encode()
    assert [fetched(own, offline=True).decode() for own in urls] == urls


MONDAY, TUESDAY = "Mon, 05 Jan 2026 10:00:00 GMT", "Tue, 06 Jan 2026 10:00:00 GMT"


@pytest.mark.parametrize("told_by", ["an ETag", "an earlier date", "a redirect", "nothing"])
def test_a_changed_archive_is_fetched_again_and_the_old_one_stays_for_its_readers(server, told_by):
    def publish(content, date):
        data = tar({"a": content})
        if told_by == "an ETag":
            server.files["/a"] = data
        elif told_by == "a redirect":  # to files that a server cannot tell apart by their times and sizes
            server.routes[f"/{date[:3]}"] = lambda handler: handler.send_file("a", data, {"ETag": '"same"'})
            server.routes["/a"] = redirect(f"/{date[:3]}")
        else:
            server.routes["/a"] = plain(data, **({} if told_by == "nothing" else {"Last_Modified": date}))

    publish(b"old", TUESDAY)
    old = archive.fetch(url := f"{server.url}/a", None)
    server.seen.clear()
    assert archive.fetch(url, None) == old
    assert [path for path, _ in server.seen].count("/a") == (2 if told_by == "nothing" else 1)
    publish(b"new", MONDAY)
    assert fetched(url, offline=True) == b"old"
    assert fetched(url) == fetched(url, offline=True) == b"new" and (old / "a").read_bytes() == b"old"


def test_a_date_says_nothing_within_its_own_second(server):
    def route(handler):
        handler.date_time_string = lambda: MONDAY
        handler.reply(200, tar({"a": content}), {"Last-Modified": MONDAY})

    server.routes["/a"] = route
    for content in (b"old", b"new"):
        assert fetched(f"{server.url}/a") == content


@pytest.mark.parametrize("failure", [403, 404, 429, 503, "silence", "no server"])
def test_the_stored_copy_serves_when_the_server_cannot_answer(server, monkeypatch, caplog, waits, failure):
    monkeypatch.setattr(archive, "ANSWER_SECONDS", 0.1)
    server.files["/a"], url = tar({"a": b"x"}), f"{server.url}/a?token=swordfish"
    fetched(url)
    server.routes["/a"] = silent if failure == "silence" else lambda handler: handler.reply(failure)
    if failure == "no server":
        server.shutdown(), server.server_close()
    assert fetched(url) == b"x" and waits == []
    assert "Using an earlier download" in caplog.text and "swordfish" not in caplog.text


def test_a_copy_that_is_known_to_be_old_never_stands_in_for_a_bad_new_one(server):
    server.files["/a"] = tar({"a": b"x"})
    fetched(f"{server.url}/a")
    server.files["/a"] = b"<html>"
    with pytest.raises(ModelError, match="could not be unpacked"):
        fetched(f"{server.url}/a")


def test_add_lora_takes_what_the_url_gives_now(server):
    with LLM(POCKET / "gptq-4bit", device="cpu") as llm:
        for name in ("lora-pirate", "lora-robot"):
            server.files["/a.zip"] = zipped(contents(name))
            llm.add_lora(name, f"{server.url}/a.zip")
        for name in llm.loras:
            assert llm.generate(HELLO, **GREEDY, lora=name).text == ANSWERS[HELLO][name]


def test_those_who_ask_at_once_share_one_download(server):
    for content in (b"old", b"new"):
        server.files["/a"], server.seen = tar({"a": content}), []
        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(fetched, [f"{server.url}/a"] * 4)) == {content}
        assert sum("If-None-Match" not in headers for _, headers in server.seen) == 1


def test_parts_of_two_versions_are_never_joined_by_a_server_that_ignores_if_range(server):
    def route(handler):
        del handler.headers["If-Range"]
        handler.send_file("a", versions.pop(0) if len(versions) > 1 else versions[0])

    versions = [tar({"a": letter * 600_000}) for letter in (b"x", b"y")]
    server.routes["/a"], server.cuts = route, [300_000]
    with suppress(ModelError):
        fetched(f"{server.url}/a")
    assert fetched(f"{server.url}/a") == b"y" * 600_000


def test_retry_after_is_obeyed(server, waits):
    server.files["/a"], server.busy = tar({"a": b"x"}), ["3600", "7"]
    with pytest.raises(ModelError, match="asks for a wait of 3,600 s"):
        archive.fetch(f"{server.url}/a", None)
    assert (archive.fetch(f"{server.url}/a", None) / "a").exists() and waits == [7]


NAMES = [
    *("s3://bucket/a.zip?sig=secret", "http://[a/a.zip?sig=secret", "HTTPS://host/a.zip?sig=secret"),
    *("https:/host/a.zip?sig=secret", "host.example/a.zip?sig=secret", "me:secret@host/a.zip", "a/b@c?sig=secret"),
    *("https://me:secret/more@host/a.zip", "https://host/a.zip#secret", "https://me:secret@host/a.zip"),
    *("a" * 300, f"a/{'a' * 300}", f"{'a' * 300}?sig=secret", "~no one/a"),
]


def download_command(name, options):
    download(name, None, "any", lora=True)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("locate", [locate_model, locate_adapter, is_adapter, download_command])
def test_a_name_that_can_be_nothing_is_refused_without_its_secret(locate, name):
    with pytest.raises((ModelError, InputError)) as refusal:
        locate(name, LoadOptions(local_files_only=True))
    assert "secret" not in "".join(traceback.format_exception(refusal.value.with_traceback(None)))


@pytest.mark.parametrize(
    "route",
    [
        *(
            redirect(f"{start}?sig=swordfish")
            for start in ("/a", "ftp://127.0.0.1/a", "http://[", "http://127.0.0.1:x")
        ),
        lambda handler: handler.wfile.write(handler.path.encode()),
        lambda handler: handler.reply(500, handler.path.encode()),
    ],
)
def test_no_failed_download_tells_its_secret(server, caplog, route):
    caplog.set_level(logging.INFO)
    server.routes["/a"] = route
    with pytest.raises(ModelError, match=f"^{server.url}/a could not be downloaded") as failure:
        locate_adapter(server.url.replace("//", "//me:swordfish@") + "/a?sig=swordfish", LoadOptions())
    assert "swordfish" not in caplog.text + "".join(traceback.format_exception(failure.value.with_traceback(None)))


def test_a_batch_gets_what_a_url_gives_now_with_or_without_force(server):
    Path("in.jsonl").write_text(
        json.dumps({"prompt": HELLO, "params": {"replicate_weights": f"{server.url}/a.zip", **GREEDY}})
    )
    options = {"model": POCKET / "gptq-4bit", "device": "cpu"}
    for name, force in [("lora-pirate", False), ("lora-robot", False), ("lora-pirate", True)]:
        server.files["/a.zip"] = zipped(contents(name))
        batch_rows.run(RowFile(Path("in.jsonl"), BARE), Path("out.jsonl"), [], options, None, force=force)
        assert json.loads(Path("out.jsonl").read_text())["text"] == ANSWERS[HELLO][name]
