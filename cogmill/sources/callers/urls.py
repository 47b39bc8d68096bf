"""Where a caller may send us. These are plain functions, which connect to nothing."""

import re
import string
from collections.abc import Collection
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import NamedTuple
from urllib.parse import quote, urljoin

from cogmill.errors import InputError
from cogmill.options import host_name
from cogmill.sources.callers import caps

_URL = re.compile(
    r"(?P<scheme>https?)://(?P<host>[\w.-]+|\[[0-9a-f:.]+\])(?::(?P<port>\d{1,5}))?"
    r"(?P<target>[/?][^#\x00-\x1f\x7f\ud800-\udfff]*)?(?:#.*)?",
    re.IGNORECASE | re.ASCII,
)
_PORTS = {"http": 80, "https": 443}

_NAT64 = ip_network("64:ff9b::/96")
_IPV6_UNICAST = ip_network("2000::/3")
# Some releases of Python call these global. The first is Azure's host agent, and 2002::/16 tunnels to any IPv4 address.
_NOT_PUBLIC = [
    ip_network(block)
    for block in ("168.63.129.16/32", "192.0.0.0/24", "192.88.99.0/24", "2001::/23", "2002::/16", "3fff::/20")
]


class Url(NamedTuple):
    """A connection is made from these very fields, so no other parser can come to read the text another way."""

    scheme: str
    host: str
    port: int
    target: str  # the path and the query

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _PORTS[self.scheme] else f"{host}:{self.port}"

    @property
    def whole(self) -> str:
        return f"{self.scheme}://{self.authority}{self.target}"

    def __str__(self) -> str:
        """Fit for a log or an error: the query may hold a signature."""
        return self.whole.partition("?")[0][:200]


def allowed_url(text: str, hosts: Collection[str], what: str) -> Url:
    """`what` stands for the URL in errors, since one that cannot be parsed cannot be rid of its secrets either."""
    if len(text) > caps.URL_CHARACTERS:
        raise InputError(f"{what} has {len(text):,} characters; the limit is {caps.URL_CHARACTERS:,}")
    found = _URL.fullmatch(text)
    if not found or not (host := host_name(found["host"])) or not 0 < int(found["port"] or 1) < 2**16:
        raise InputError(f"{what} should be a plain http or https URL, with no user name or password")
    if not is_listed(host, hosts):
        raise InputError(f"{what} is on {host}, which is not in lora_hosts")
    scheme, target = found["scheme"].lower(), quote(found["target"] or "", safe=string.punctuation)
    return Url(scheme, host, int(found["port"] or _PORTS[scheme]), target if target[:1] == "/" else f"/{target}")


def redirected(url: Url, location: str, hosts: Collection[str], what: str) -> Url:
    try:
        text = urljoin(url.whole, quote(location, safe=string.punctuation, encoding="latin-1"))  # a header's own bytes
    except ValueError:
        text = ""
    return allowed_url(text, hosts, what)


def is_listed(host: str, hosts: Collection[str]) -> bool:
    """For hosts as `host_name` spells them. No name ends in a number, so an address matches only itself."""
    return any(host == listed or host.endswith(f".{listed}") for listed in hosts)


def may_connect(address: str, hosts: Collection[str]) -> bool:
    return host_name(address) in hosts or _is_public(ip_address(address))


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv6Address):
        if address.ipv4_mapped is not None or address in _NAT64:
            return _is_public(IPv4Address(address.packed[-4:]))
        if address not in _IPV6_UNICAST:
            return False
    return address.is_global and not address.is_multicast and not any(address in block for block in _NOT_PUBLIC)
