"""What a URL may show in a message, and which part of it says what file it names."""

from urllib.parse import urlsplit

from cogmill.errors import ModelError

_V4_FIELDS = ("algorithm", "credential", "date", "expires", "signedheaders", "signature")
# Each scheme of signing, as the fields that show it and the others that belong to it. A field such as `token` or
# `policy` may say which file is meant, so nothing counts as a signature outside these.
_SCHEMES = (
    ({"x-amz-signature"}, {"x-amz-security-token", *(f"x-amz-{name}" for name in _V4_FIELDS)}),  # S3
    ({"signature", "awsaccesskeyid"}, {"expires", "x-amz-security-token"}),  # S3's older one
    ({"x-goog-signature"}, {f"x-goog-{name}" for name in _V4_FIELDS}),  # Google
    ({"signature", "googleaccessid"}, {"expires"}),  # Google's older one
    ({"signature", "key-pair-id"}, {"expires", "policy", "hash-algorithm"}),  # CloudFront
    (
        {"sig", "sv"},  # Azure
        {"ss", "srt", "sp", "se", "st", "spr", "sip", "sr", "si", "sdd", "ses", "saoid", "suoid", "sduoid", "scid"}
        | {"skoid", "sktid", "skt", "ske", "sks", "skv", "skdutid", "rscc", "rscd", "rsce", "rscl", "rsct"},
    ),
)


def is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def public(url: str) -> str:
    """A URL without its credentials and query, fit for a log."""
    try:
        parts = urlsplit(url)
        _ = parts.port  # which raises for the start of a password that has a slash in it
    except ValueError:
        raise ModelError("the URL's host or port is not valid") from None
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def shown(name: str) -> str:
    """Any name that a user gave, fit for a log. It may be a URL with a slip in it."""
    if "://" in name:
        return public(name)
    before_query = name.partition("?")[0]
    return before_query.rpartition("@")[2] if ":" in before_query else before_query


def unsigned(url: str) -> str:
    """The URL without its signature, so that a renewed one names the same file. It may still hold other secrets."""
    address, _, query = url.partition("#")[0].partition("?")
    fields = [(field.partition("=")[0].lower(), field) for field in query.split("&")]
    names, dropped = {name for name, _ in fields}, set[str]()
    for marks, others in _SCHEMES:
        if marks <= names:
            dropped |= marks | others
    return f"{address}?{'&'.join(field for name, field in fields if name not in dropped)}"
