"""What a caller's archive may hold."""

import gzip
import io
import json
import pickle
import re
import tarfile
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support.file_server import contents, tar, zipped
from support.pocket import POCKET, ROOT

from cogmill import ModelError
from cogmill.sources.callers import caps

PIRATE = contents("lora-pirate")
CONFIG = {"adapter_config.json": PIRATE["adapter_config.json"]}


def saved(content, **keywords):
    torch.save(content, data := io.BytesIO(), **keywords)
    return data.getvalue()


def pickled(data):
    return zipped(CONFIG | {"adapter_model.bin": data})


def with_records(changes, method=zipfile.ZIP_STORED):
    """A file from `torch.save`, with some of its records replaced."""
    with (
        zipfile.ZipFile(io.BytesIO(saved({"a": torch.ones(4)}))) as old,
        zipfile.ZipFile(data := io.BytesIO(), "w", method) as new,
    ):
        for name in old.namelist():
            new.writestr(name, changes.get(name.partition("/")[2], old.read(name)))
    return pickled(data.getvalue())


def with_config(**changes):
    return zipped(PIRATE | {"adapter_config.json": json.dumps(json.loads(CONFIG["adapter_config.json"]) | changes)})


def header(size, kind=tarfile.REGTYPE):
    member = tarfile.TarInfo("a")
    member.size, member.type = size, kind
    return member.tobuf(tarfile.GNU_FORMAT)


def bzip2_zip():
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_BZIP2) as out:
        out.writestr("a", b"x")
    return data.getvalue()


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def nested_key():
    """A pickle of 200 bytes: a dict whose key takes 2⁴⁰ steps to hash."""
    return b"\x80\x02}K\x01" + b"q\x00h\x00\x86" * 40 + b"K\x01s."


BAD = {
    "not an archive": (lambda: b"<html>", "could not be unpacked"),
    "empty": (lambda: b"", "could not be unpacked"),
    "cut short": (lambda: zipped(PIRATE)[:-30], "could not be unpacked"),
    "a file where a folder is": (lambda: tar({"a": b"", "a/b": b""}), "could not be unpacked"),
    "a bare pickle": (lambda: saved({}), "is a PyTorch file, not an archive"),
    "a link": (lambda: tar({"adapter_config.json": "../elsewhere"}), "not a plain file"),
    "a way up": (lambda: zipped({"../../../escaped": b""}), "not a plain file"),
    "a model": (lambda: zipped({"config.json": b"{}", "model.safetensors": b""}), "is not an adapter"),
    "two adapters": (lambda: zipped({f"{n}/adapter_config.json": b"" for n in "ab"}), "several adapters"),
    "many members": (lambda: zipped({f"{n}/": b"" for n in range(257)}), "257 members or more; the limit is 256"),
    "many folders": (lambda: header(0, tarfile.DIRTYPE) * 300, "257 members"),
    "a long list": (lambda: zipped({f"{n:060000}": b"" for n in range(20)}), "a list of .* the limit is 256 members"),
    "deep": (lambda: tar({"a/" * 1500 + "b": b""}), "levels of folders or more; the limit is 16"),
    "a large member": (lambda: header(2**32 + 1), "4,294,967,297 bytes when unpacked"),
    "a large header": (lambda: header(2**31, tarfile.GNUTYPE_LONGNAME), "8,192 bytes in one header"),
    "endless padding": (lambda: gzip.compress(tar(PIRATE) + bytes(2**23), 1), "in all headers and padding"),
    "a sparse member": (lambda: header(0, tarfile.GNUTYPE_SPARSE), "not a plain file"),
    "bzip2 in a zip": (bzip2_zip, "should be stored or deflated"),
    "a large config": (lambda: zipped(PIRATE | {"adapter_config.json": bytes(2**22 + 1)}), "the limit is 4,194,304"),
    "a config that is no JSON": (lambda: zipped(PIRATE | {"adapter_config.json": b"{"}), "is not valid JSON"),
    "rank": (lambda: with_config(r=257), "a rank of 257; the limit is 256"),
    "one module's rank": (lambda: with_config(rank_pattern={"q_proj": 512}), "a rank of 512"),
    "a long list of tensors": (lambda: pickled((2**26).to_bytes(8, "little") + b"{"), "bytes in its header"),
    "GGUF": (lambda: pickled(b"GGUF"), "is a GGUF file"),
    "code": (lambda: pickled(saved({"a": Call(Path.touch, Path("escaped"))})), "only floating-point tensors"),
    "code by another name": (
        lambda: zipped(CONFIG | {"adapter_model.safetensors": saved({"a": Call(bytearray, 2**40)})}),
        "holds __builtin__.bytearray",
    ),
    "no tensors": (lambda: pickled(saved({"a": [1]})), "tensors by name and nothing else"),
    "a bare pickle of Python's": (lambda: pickled(pickle.dumps({})), "is not a dict of tensors from torch.save"),
    "one number, many times": (lambda: pickled(saved({"a": torch.ones(1).expand(2**30)})), "larger than its storage"),
    "a short storage": (lambda: with_records({"data/0": bytes(15)}), "larger than its storage"),
    "a deflated storage": (lambda: with_records({}, zipfile.ZIP_DEFLATED), "is damaged"),
    "big-endian": (lambda: with_records({"byteorder": b"big"}), "big-endian"),
    "much memory": (lambda: with_records({"data.pkl": b"\x80\x02Nr\xff\xff\xff\x0f."}), "within the limits of"),
    "much time": (lambda: with_records({"data.pkl": nested_key()}), "within the limits of 1 s"),
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_archive_is_refused_by_name_and_leaves_nothing(server, caller, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(caps, "PICKLE_SECONDS", 1)
    make, message = BAD[kind]
    server.files["/a"] = make()
    with pytest.raises(ModelError, match=f"^{server.url}/a[ :].*{message}") as refusal:
        caller.fetch(f"{server.url}/a?sig=swordfish")
    assert not re.search(f"swordfish|{tmp_path.parts[1]}/|callers", str(refusal.value))
    assert caller.entries() == [] and not list(tmp_path.rglob("escaped"))


@pytest.mark.parametrize(
    ("archive", "message"),
    [
        (lambda: zipped(PIRATE | {"zeros": bytes(2**20)}), "bytes when unpacked"),
        (lambda: pickled(saved(dict.fromkeys("abcde", torch.zeros(2**16)))), "bytes of tensors"),
    ],
)
def test_a_small_archive_cannot_unpack_to_much(server, caller, monkeypatch, archive, message):
    monkeypatch.setattr(caps, "UNPACKED_BYTES", 2**20)
    server.files["/a"] = archive()
    with pytest.raises(ModelError, match=f"{message} or more; the limit is 1,048,576"):
        caller.fetch(f"{server.url}/a")


def test_the_highest_rank_passes(server, caller):
    server.files["/a"] = with_config(r=caps.RANK)
    assert caller.fetch(f"{server.url}/a").keys() == PIRATE.keys()


def test_a_pickle_gives_the_tensors_that_torch_reads(server, caller):
    views = {"scalar": torch.tensor(2.5), "parameter": torch.nn.Parameter(torch.randn(3))}
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        whole = torch.randn(9, 13).to(dtype)
        for n in range(20):
            top, left, down, across = torch.randint(1, 5, [4]).tolist()
            views[f"{dtype} {n}"] = (whole.T if n % 2 else whole)[top::down, left::across]
    robot = (POCKET / "lora-robot/adapter_model.bin").read_bytes()
    for n, data in enumerate([robot, saved(views), saved(torch.nn.Linear(2, 3).state_dict())]):
        server.files[f"/{n}"] = pickled(data)
        files = caller.fetch(f"{server.url}/{n}")
        got, want = safetensors.torch.load(files.pop("adapter_model.safetensors")), torch.load(io.BytesIO(data))
        assert files == CONFIG and got.keys() == want.keys()
        assert all(got[name].dtype == want[name].dtype and got[name].equal(want[name]) for name in want)


def test_the_docs_state_every_cap():
    page = (ROOT / "docs/replicate-weights.md").read_text()
    for name, cap in vars(caps).items():
        if name.endswith("_BYTES"):
            assert (f" {cap // 2**30} GiB" if cap >= 2**30 else f" {cap // 2**20} MiB") in page, name
        elif name.isupper():
            assert re.search(rf"\| {cap:,} ", page), name


def test_a_template_is_kept_and_a_tokenizer_is_not(caller, server):
    server.files["/a"] = zipped(
        PIRATE | dict.fromkeys(["tokenizer.json", "tokenizer.model", "chat_template.jinja"], "a")
    )
    assert caller.fetch(f"{server.url}/a").keys() == {*PIRATE, "chat_template.jinja"}
