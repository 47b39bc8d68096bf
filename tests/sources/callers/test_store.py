"""The disk cache alone, with no download between one use and the next."""

import random

from cogmill.sources.callers import caps
from cogmill.sources.callers.store import Store


def test_the_least_recently_used_goes_however_close_the_uses_are(tmp_path, monkeypatch):
    monkeypatch.setattr(caps, "CACHE_BYTES", 4500)
    store, rng, recent = Store(tmp_path), random.Random(0), []
    for key in rng.choices("abcdef", k=300):
        if (entry := store.find(key)) is None:
            entry = store.begin()
            entry.grow(1000)
            (entry.path / "weights").write_bytes(bytes(1000))
            entry.publish(key, "1")
        entry.release()
        recent = [*(other for other in recent if other != key), key][-4:]
        assert {path.name[0] for path in tmp_path.iterdir()} == set(recent)
