"""Callers' downloads, from servers that these tests start on the loopback address."""

import os
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from support.file_server import Held, contents, file_server, plain, redirect, silent, tar, zipped
from support.pocket import eventually

from cogmill import BusyError, InputError, ModelError
from cogmill.sources.callers import caps, downloads, sources, transfer
from cogmill.sources.locate import locate_adapter

PIRATE = contents("lora-pirate")
ZIP = zipped(PIRATE)
NEWER = PIRATE | {"chat_template.jinja": b"new"}


class LeftError(BaseException):
    """Like Cog's cancel."""


def leaving_at(event):
    def poll():
        if event.is_set():
            raise LeftError

    return poll


def waiters(caller):
    return sum(download.waiters for download in list(caller.downloads._running.values()))


@pytest.mark.parametrize("mode", ["zip", "w", "w:gz", "w:bz2", "w:xz"])
def test_an_archive_is_fetched_once_and_only_the_adapter_is_kept(server, caller, mode):
    members = {f"out/{name}": data for name, data in (PIRATE | {"optimizer.pt": b"x"}).items()} | {"README.md": b""}
    server.files["/a"] = zipped(members) if mode == "zip" else tar(members, mode)
    url = f"{server.url}/a"
    assert caller.fetch(url) == caller.fetch(url) == caller.another(local_files_only=True).fetch(url) == PIRATE
    assert len(server.sent) == 1
    assert {path.name for path in caller.entries()[0].rglob("*")} == {"adapter", "charge", "mark", *PIRATE}
    with pytest.raises(ModelError, match="local_files_only"):
        caller.another(local_files_only=True).fetch(f"{url}?other")


def test_without_the_signature_nobody_gets_what_was_fetched_with_it(server, caller):
    server.routes["/a"] = lambda handler: handler.reply(200, ZIP) if "swordfish" in handler.path else handler.reply(403)
    signed = f"{server.url}/a?X-Amz-Signature=swordfish"
    locate_adapter(signed, caller.options)  # the operator's copy, which is kept without its signature
    assert caller.fetch(signed) == PIRATE and len(server.seen) == 2
    for url in (f"{server.url}/a", f"{server.url}/a?X-Amz-Signature=guess"):
        with pytest.raises(ModelError, match=r"/a answered HTTP 403"):
            caller.fetch(url)


def test_every_redirect_is_checked(server, caller):
    with file_server() as other:
        server.files["/a"] = other.files["/a"] = ZIP
        server.routes["/0"] = redirect(f"{other.url}/a")
        server.routes |= {f"/{n}": redirect(f"{n - 1}?sig=swordfish", 307) for n in range(1, 6)}
        assert caller.fetch(f"{server.url}/4") == PIRATE
        with pytest.raises(ModelError, match="redirects more than the limit of 5"):
            caller.fetch(f"{server.url}/5")
        other.seen.clear()
        for location, message in {
            f"http://localhost:{other.server_port}/a": "is on localhost, which is not in lora_hosts",
            f"http://me:swordfish@127.0.0.1:{other.server_port}/a": "no user name or password",
            f"file://{__file__}": "should be a plain http or https URL",
            "http://[": "should be a plain http or https URL",
        }.items():
            server.routes["/0"] = redirect(f"{location}?sig=swordfish")
            with pytest.raises(InputError, match=f"The redirect from .*/1 .*{message}") as refusal:
                caller.fetch(f"{server.url}/1?sig=swordfish")
            assert "swordfish" not in str(refusal.value)
        assert other.seen == []


def test_a_listed_name_with_a_private_address_is_refused_proxy_or_not(server, caller, monkeypatch):
    server.files["/a"], url = ZIP, f"http://localhost:{server.server_port}/a"
    with file_server() as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy.url)
        with pytest.raises(InputError, match="localhost has no public address"):
            caller.another(lora_hosts="localhost").fetch(url)
        assert server.seen == []
        assert caller.another(lora_hosts="localhost,127.0.0.1").fetch(url) == PIRATE
        assert proxy.seen == []
    with pytest.raises(InputError, match="not in lora_hosts"):  # though it is in the cache
        caller.fetch(url)


def test_https_holds_the_certificate_to_the_urls_host(caller, tmp_path, monkeypatch):
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=DNS:localhost"
    subprocess.run([*request.split(), "-keyout", "key.pem", "-out", "cert.pem"], cwd=tmp_path, check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    caller = caller.another(lora_hosts="localhost,127.0.0.1")
    with file_server(tls) as secure:
        secure.files["/a"], by_name = ZIP, f"https://localhost:{secure.server_port}/a"
        with pytest.raises(ModelError, match=r"certificate that is not valid \(self.signed"):
            caller.fetch(by_name)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        with pytest.raises(ModelError, match=r"certificate that is not valid \(IP address mismatch"):
            caller.fetch(f"{secure.url}/a")
        assert caller.fetch(by_name) == PIRATE


def test_a_hub_id_carries_no_login_and_never_reads_the_operators_copy(server, caller, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login me password swordfish")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    server.repositories["test/secret"], server.private = {"main": PIRATE}, {"test/secret"}
    locate_adapter("test/secret", caller.options)
    server.seen.clear()
    for name in ("test/secret", "test/missing", "test/gated", "test/pirate@nope"):
        with pytest.raises(ModelError, match=f"{name} is not a public repository") as refusal:
            caller.fetch(name)
        assert "HF_TOKEN" not in str(refusal.value)
    with pytest.raises(ModelError, match="test/pocket is not an adapter"):
        caller.fetch("test/pocket")
    assert caller.fetch("test/pirate") == PIRATE
    assert {name for _, headers in server.seen for name in headers} == {"Host", "User-Agent", "Accept-Encoding"}


def test_a_hub_id_follows_its_branch_after_a_while(server, caller, monkeypatch):
    caller.fetch("test/pirate")
    server.seen.clear()
    assert caller.fetch("test/pirate") == PIRATE and server.seen == []
    monkeypatch.setattr(sources, "FRESH_SECONDS", 0)
    caller = caller.another()
    assert caller.fetch("test/pirate") == PIRATE and len(server.seen) == 1
    server.repositories["test/pirate"]["main"] = NEWER
    assert caller.fetch("test/pirate") == NEWER and len(caller.entries()) == 1


def test_the_last_known_commit_serves_under_the_hubs_rate_limit(server, caller):
    limit = {"RateLimit": '"api";r=0;t=20'}
    server.busy = [limit]
    with pytest.raises(ModelError, match="too many requests, and the server asks for a wait of 20 s") as refusal:
        caller.fetch("test/pirate")
    assert "check the name" not in str(refusal.value)
    caller.fetch("test/pirate")
    restarted, server.busy, server.seen = caller.another(), [limit], []
    assert restarted.fetch("test/pirate") == restarted.fetch("test/pirate@main") == PIRATE
    assert restarted.fetch("test/pirate") == caller.another(local_files_only=True).fetch("test/pirate") == PIRATE
    assert len(server.seen) == 2  # one for each spelling, and none during the wait


def test_a_repository_that_has_become_private_is_served_no_more(server, caller):
    caller.fetch("test/pirate")
    server.private = {"test/pirate"}
    with pytest.raises(ModelError, match="is not a public repository"):
        caller.another().fetch("test/pirate")
    assert caller.entries() == []


@pytest.mark.parametrize("validator", ["ETag", "Last_Modified", None])
def test_a_changed_archive_is_fetched_again_while_its_users_keep_the_old_one(server, caller, validator):
    def publish(files, day):
        headers = {"ETag": f'"{day}"', "Last_Modified": f"Mon, 0{day} Jan 2026 10:00:00 GMT"}
        server.routes["/a"] = plain(zipped(files), **({validator: headers[validator]} if validator else {}))

    publish(PIRATE, 5)
    with caller.opened(url := f"{server.url}/a") as old:
        with caller.opened(url) as again:
            assert (again == old) == (validator is not None)
        publish(NEWER, 6)
        assert caller.fetch(url) == caller.another(local_files_only=True).fetch(url) == NEWER
        assert {path.name for path in old.iterdir()} == set(PIRATE)
    publish(PIRATE, 5)
    assert caller.fetch(url) == PIRATE and len(caller.entries()) == 1


@pytest.mark.parametrize(("rules", "asked"), [("public, max-age=3600", 1), ("max-age=3600, no-cache", 2), ("", 2)])
def test_the_server_says_whether_it_is_asked_each_time(server, caller, rules, asked):
    server.routes["/a"] = plain(ZIP, ETag='"1"', Cache_Control=rules)
    assert caller.fetch(f"{server.url}/a") == caller.fetch(f"{server.url}/a") == PIRATE
    assert len(server.seen) == asked


@pytest.mark.parametrize(("failure", "asked"), [(403, 2), (404, 2), (503, 2), ("silence", 1)])
def test_the_stored_copy_serves_when_the_server_cannot_answer(server, caller, monkeypatch, failure, asked):
    server.files["/a"], url = ZIP, f"{server.url}/a"
    caller.fetch(url)
    server.routes["/a"], server.seen = lambda handler: handler.reply(failure), []
    if failure == "silence":
        server.routes["/a"] = silent
        for module in (transfer, downloads):
            monkeypatch.setattr(module, "ANSWER_SECONDS", 0.1)
    assert caller.fetch(url) == caller.fetch(url) == PIRATE and len(server.seen) == asked


def test_the_question_to_the_server_keeps_to_the_allowed_hosts_too(server, caller):
    server.files["/a"] = server.files["/b"] = ZIP
    caller.fetch(f"{server.url}/a")
    server.routes["/a"] = redirect(f"http://localhost:{server.server_port}/b")
    with pytest.raises(InputError, match="not in lora_hosts"):
        caller.fetch(f"{server.url}/a")
    assert "/b" not in dict(server.seen)


def test_a_hub_ids_rank_is_refused_before_its_weights_are_fetched(server, caller):
    server.repositories["test/pirate"]["main"] = PIRATE | {"adapter_config.json": b'{"r": 257}'}
    with pytest.raises(ModelError, match=r"^test/pirate: adapter_config.json gives a rank of 257; the limit is 256"):
        caller.fetch("test/pirate")
    assert [name for name, _ in server.sent] == ["adapter_config.json"] and caller.entries() == []


def test_many_share_one_download_which_outlives_the_one_who_began_it(server, caller):
    server.routes["/slow"], server.files["/quick"] = (held := Held(ZIP)), ZIP
    with ThreadPoolExecutor(8) as pool:
        first = pool.submit(caller.fetch, f"{server.url}/slow", poll=leaving_at(leave := threading.Event()))
        assert held.asked.wait(60)
        others = [pool.submit(caller.fetch, f"{server.url}/slow") for _ in range(7)]
        eventually(lambda: waiters(caller) == 8)
        leave.set()
        assert isinstance(first.exception(), LeftError)
        assert caller.fetch(f"{server.url}/quick") == PIRATE
        held.go.set()
        assert [other.result() for other in others] == [PIRATE] * 7
    assert [path for path, _ in server.seen] == ["/slow", "/quick"]


def test_the_last_to_leave_ends_the_download_and_the_next_starts_afresh(server, caller):
    server.routes["/a"] = held = Held(ZIP)
    with pytest.raises(LeftError):
        caller.fetch(f"{server.url}/a", poll=leaving_at(held.asked))
    assert held.dropped.wait(60)
    eventually(lambda: caller.entries() == [])
    held.go.set()
    assert caller.fetch(f"{server.url}/a") == PIRATE


def endless(start, piece, pause=0):
    def route(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\n" + start)
        while not threading.Event().wait(pause):
            handler.wfile.write(piece)

    return route


@pytest.mark.parametrize(
    ("cap", "limit", "route", "message"),
    [
        ("SILENT_SECONDS", 0.05, Held(ZIP), "silent; the limit is 0.05 s"),
        ("SECONDS", 0.2, endless(b"X: ", b"x", 0.01), "within the limit of 0.2 s"),
        ("SECONDS", 0.2, endless(b"\r\n", b"x", 0.01), "within the limit of 0.2 s"),
        ("DOWNLOAD_BYTES", 2**20, endless(b"\r\n", bytes(2**16)), "the limit is 1,048,576"),
        ("DOWNLOAD_BYTES", 2**20, endless(b"Transfer-Encoding: chunked\r\n\r\n-1\r\n", bytes(2**16)), "1,048,576"),
        ("DOWNLOAD_BYTES", 2**20, endless(b"Content-Length: 1048577\r\n\r\n", b"x", 0.01), "has 1,048,577 bytes"),
    ],
)
def test_a_server_cannot_go_on_for_ever(server, caller, monkeypatch, cap, limit, route, message):
    monkeypatch.setattr(caps, cap, limit)
    server.routes["/a"] = route
    with pytest.raises(ModelError, match=message):
        caller.fetch(f"{server.url}/a")
    eventually(lambda: caller.entries() == [] and "download" not in [one.name for one in threading.enumerate()])


def test_a_passing_failure_is_tried_again_but_not_for_long(server, caller):
    server.files["/a"] = tar(PIRATE | {"padding": bytes(500_000)})
    server.busy, server.cuts = ["0"], [400_000]
    assert caller.fetch(f"{server.url}/a") == PIRATE
    server.cuts = [400_000] * 3
    with pytest.raises(ModelError, match=r"/a could not be downloaded \(IncompleteRead\)$"):
        caller.fetch(f"{server.url}/a?sig=swordfish")
    server.busy = ["60"]
    with pytest.raises(ModelError, match="HTTP 429"):
        caller.fetch(f"{server.url}/a?sig=swordfish")


def test_an_adapter_that_the_loader_refuses_is_dropped_and_its_path_is_not_told(server, caller):
    def refuse(folder):
        raise ModelError(f"{folder}/adapter_config.json is wrong, and so is {folder}")

    server.files["/a"], url = ZIP, f"{server.url}/a"
    descriptors = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    with pytest.raises(ModelError, match=f"^{url}: adapter_config.json is wrong, and so is {url}$"):
        caller.fetch(f"{url}?sig=swordfish", use=refuse)
    assert caller.entries() == []
    with pytest.raises(InputError), caller.opened(url):
        raise InputError("the prompt is at fault, and not the adapter")
    assert len(caller.entries()) == 1
    eventually(lambda: len(os.listdir("/proc/self/fd")) <= descriptors)  # noqa: PTH208


def test_a_cache_that_cannot_be_written_is_not_named(server, caller, tmp_path):
    (tmp_path / "downloads").write_text("a file")
    with pytest.raises(ModelError, match=r"/a could not be stored \(Not a directory\)$"):
        caller.fetch(f"{server.url}/a")


def test_the_cache_keeps_to_its_size_and_spares_what_is_in_use(server, caller, monkeypatch):
    size = sum(map(len, PIRATE.values()))
    monkeypatch.setattr(caps, "CACHE_BYTES", int(4.5 * size))  # an archive takes twice its size while it is unpacked
    server.files["/a"], url = tar(PIRATE), f"{server.url}/a?{{}}".format

    def is_kept(n):
        try:
            return caller.another(local_files_only=True).fetch(url(n)) == PIRATE
        except ModelError:
            return False

    (caller.cache / "callers/.left-by-a-killed-process").mkdir(parents=True)
    with caller.another().opened(url(0)) as held:
        for n in (1, 2, 1, 3):
            caller.fetch(url(n))
            assert sum(path.stat().st_size for path in caller.cache.rglob("*") if path.is_file()) < caps.CACHE_BYTES
        assert list(map(is_kept, range(4))) == [True, True, False, True] and len(caller.entries()) == 3
        with ExitStack() as stack:
            folders = [held, *(stack.enter_context(caller.opened(url(n))) for n in (1, 3))]
            with pytest.raises(BusyError, match="in use fill their cache"):
                caller.fetch(url(4))
            assert all((folder / "adapter_config.json").exists() for folder in folders)
    assert caller.fetch(url(4)) == PIRATE


def test_no_folder_vanishes_under_its_user_in_a_crowd(server, caller, monkeypatch):
    monkeypatch.setattr(caps, "CACHE_BYTES", 12 * len(ZIP))
    server.files["/a"], callers = ZIP, [caller, caller.another()]

    def fetched(n):
        return callers[n % 2].fetch(f"{server.url}/a?{n // 3 % 15}")

    with ThreadPoolExecutor(4) as pool:
        assert all(files == PIRATE for files in pool.map(fetched, range(90)))
    assert len(caller.entries()) <= 12
    assert not [entry for entry in caller.entries() if entry.name.startswith(".")]
