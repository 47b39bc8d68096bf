"""The rules for hosts and addresses, as plain functions. Nothing here makes a connection."""

from ipaddress import IPv6Address
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants
from hypothesis import given
from hypothesis import strategies as st

from cogmill import InputError
from cogmill.options import LoadOptions, options_from_environment
from cogmill.sources.callers.sources import HubId, parse_source
from cogmill.sources.callers.urls import allowed_url, may_connect, redirected

HOSTS = ("good.example", "192.0.2.7", "2001:db8::7")


def hosts(value):
    return LoadOptions.parse({"lora_hosts": value}).lora_hosts


def test_lora_hosts_as_people_write_it(monkeypatch):
    assert hosts(" Good.Example. ,192.0.2.7, [2001:DB8:0::7],good.example,") == hosts(list(HOSTS)) == HOSTS
    assert hosts("") == hosts([]) == ()
    assert "lora_hosts" not in options_from_environment()
    monkeypatch.setenv("COGMILL_LORA_HOSTS", "")
    assert hosts(options_from_environment()["lora_hosts"]) == ()
    assert options_from_environment({"lora_hosts": "a.example"})["lora_hosts"] == "a.example"


@pytest.mark.parametrize(
    "entry",
    ["https://a.test", "a.test/x", "a.test:80", "*", "*.test", ".test", "10.0.0.0/8", "0.0.1", "é.test", 7],
)
def test_an_entry_that_is_no_host_is_refused(entry):
    with pytest.raises(InputError, match=r"lora_hosts=.*should be"):
        hosts(entry)


def test_the_default_hosts_cover_replicates_and_the_hubs_downloads():
    default = LoadOptions().lora_hosts
    for host in ("replicate.delivery", "pbxt.replicate.delivery", "huggingface.co", "cas-bridge.xethub.hf.co"):
        assert allowed_url(f"https://{host}/a.zip", default, "it").host == host
    with pytest.raises(InputError, match="not in lora_hosts"):
        allowed_url("https://anyone.hf.space/a.zip", default, "it")


@pytest.mark.parametrize(
    ("text", "whole"),
    [
        ("HTTPS://CDN.Good.Example.:443/A%2Fb?x=%3D&y=+#part", "https://cdn.good.example/A%2Fb?x=%3D&y=+"),
        ("http://good.example?x", "http://good.example/?x"),
        ("http://192.0.2.7:81/my lora é.zip", "http://192.0.2.7:81/my%20lora%20%C3%A9.zip"),
        ("http://[2001:db8:0::7]", "http://[2001:db8::7]/"),
    ],
)
def test_a_url_has_one_spelling(text, whole):
    assert allowed_url(text, HOSTS, "it").whole == whole


@pytest.mark.parametrize(
    "start",
    [
        *("http://notgood.example", "http://good.example.bad.example", "http://example", "http://a.192.0.2.7"),
        *("http://good.example@bad.example", "http://bad.example\\@good.example", "http://swordfish@good.example"),
        *("http://bad.example#.good.example", "http://bad.example?.good.example", "http://bad.example\\.good.example"),
        *("http://bad%2f.good.example", "http://good.example:0", "http://good.example:65536", "http://good.example\n"),
        *("http://3221225991", "http://0xc0000207", "http://192.0.519", "http://0300.0.2.7", "http://[192.0.2.7]"),
        *("http://good.example/a\r\nX: y", "ftp://good.example", "file://", "//good.example", "http://"),
        "http://good.example/" + "a" * 8192,
    ],
)
def test_other_urls_are_refused_without_their_secrets(start):
    with pytest.raises(InputError) as refusal:
        parse_source(f"{start}/a.zip?sig=swordfish", HOSTS, "replicate_weights")
    assert "replicate_weights" in str(refusal.value) and "swordfish" not in str(refusal.value)


@given(st.lists(st.sampled_from([*"@\\/#?:.[]%; \t", "good.example", "bad.example", "80"]), max_size=6).map("".join))
def test_whatever_passes_is_on_a_listed_host_to_another_parser_too(middle):
    base = allowed_url("https://good.example/a/b", HOSTS, "it")
    for location in (f"https://good.example{middle}", f"https://{middle}good.example", middle):
        try:
            url = redirected(base, location, HOSTS, "it")
        except InputError:
            continue
        assert urlsplit(url.whole).hostname == url.host and f".{url.host}".endswith(".good.example")


@pytest.mark.parametrize(
    "address",
    [
        *("0.0.0.0", "127.0.0.1", "127.9.9.9", "10.0.0.1", "172.16.0.1", "192.168.0.1", "100.64.0.1", "169.254.0.1"),
        *("192.0.0.192", "198.18.0.1", "224.0.0.1", "240.0.0.1", "255.255.255.255", "168.63.129.16"),
        *("::", "::1", "fe80::1", "fe80::1%1", "fc00::1", "fec0::1", "ff0e::1", "64:ff9b:1::1", "2001::1", "::a00:1"),
    ],
)
def test_an_address_that_is_not_public_is_refused(address):
    assert not may_connect(address, HOSTS)


def test_a_public_address_passes_and_so_does_the_very_one_that_is_listed():
    assert all(may_connect(address, ()) for address in ("93.184.216.34", "2606:2800::1", "64:ff9b::93.184.216.34"))
    assert all(may_connect(address, HOSTS) for address in ("192.0.2.7", "::ffff:192.0.2.7", "2001:db8:0:0::7"))
    assert not any(may_connect(address, HOSTS) for address in ("192.0.2.8", "2001:db8::8"))


@given(st.one_of(*(st.ip_addresses(network=block) for block in ("10.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16"))))
def test_no_ipv6_wrapping_makes_a_private_address_public(address):
    six_to_four = IPv6Address(0x2002 << 112 | int(address) << 80)
    assert not any(may_connect(f"{form}", ()) for form in (f"::ffff:{address}", f"64:ff9b::{address}", six_to_four))


def test_a_source_is_never_a_path(monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", "https://good.example")
    for text in ("/tmp", "./a/b", "../a", "~/a", "a/b/c", "a", "a/b@..", "a/b@c d", "C:\\a"):
        with pytest.raises(InputError, match="URL of a zip or tar, or a Hub id"):
            parse_source(text, HOSTS, "it")
    for text, shown in {
        "loras/a": "loras/a",
        " a/b@refs/pr/1\n": "a/b@refs/pr/1",
        "https://good.example/a/b/": "a/b",
    }.items():
        source = parse_source(text, HOSTS, "it")
        assert isinstance(source, HubId) and str(source) == shown
    with pytest.raises(InputError, match=r"the Hub is on good\.example, which is not in lora_hosts"):
        parse_source("a/b", ["other.example"], "it")
    with pytest.raises(InputError, match="turned off"):
        parse_source("a/b", [], "it")
