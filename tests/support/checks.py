"""The checks at start, made small enough for a CPU."""

from cogmill.model import graphs
from cogmill.model.checks import kernels, probe


def shorten(monkeypatch, prompt_sizes=(4,)):
    monkeypatch.setattr(graphs, "PROMPT_SIZES", prompt_sizes)
    monkeypatch.setattr(kernels, "prompt_sizes", lambda tuning: prompt_sizes)
    monkeypatch.setattr(kernels, "CONTEXT", 100)
    monkeypatch.setattr(kernels, "LAYER_ROWS", 2)
    monkeypatch.setattr(probe, "LONG_PROMPT", prompt_sizes[-1] + 1)


def forget_verdicts(monkeypatch, folder):
    """Verdicts and tunings go into that folder. The C kernels and Triton's stay in their own caches."""
    for module in ("checks.verdicts", "tuning.tunings"):
        monkeypatch.setattr(f"cogmill.model.{module}.cache_home", lambda: folder / "cache")
