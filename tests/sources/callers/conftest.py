from contextlib import nullcontext

import pytest
from urllib3.util import Retry

from cogmill.options import LoadOptions
from cogmill.sources.callers import transfer
from cogmill.sources.callers.downloads import Downloads
from cogmill.sources.callers.sources import parse_source


class Caller:
    def __init__(self, cache, **options):
        self.cache, self.options = cache, LoadOptions.parse({"cache_dir": cache, "lora_hosts": "127.0.0.1", **options})
        self.downloads = Downloads(self.options)

    def another(self, **options):
        """As another process would be, with the same cache."""
        return Caller(self.cache, **options)

    def opened(self, text, use=nullcontext, poll=lambda: None):
        return self.downloads.opened(parse_source(text, self.options.lora_hosts, "replicate_weights"), use, poll)

    def fetch(self, text, **keywords):
        with self.opened(text, **keywords) as folder:
            return {path.name: path.read_bytes() for path in folder.iterdir()}

    def entries(self):
        return list(self.cache.glob("callers/*"))


@pytest.fixture
def caller(server, tmp_path, monkeypatch):
    """It may reach 127.0.0.1 alone, and its Hub is `server`."""
    monkeypatch.setattr(transfer, "_RETRY", Retry(total=2))
    return Caller(tmp_path / "downloads")
