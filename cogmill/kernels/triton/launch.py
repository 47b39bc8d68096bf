"""Launching kernels."""

from typing import Any

from cogmill.kernels.card import Card


def launch(kernel: Any, card: Card, grid: tuple[int, ...], /, **arguments: Any) -> None:
    """From Hopper on, a kernel may start while the one before it is still running."""
    options = {"PDL": True, "launch_pdl": True} if card.capability >= 90 else {"PDL": False}
    kernel[grid](**arguments, **options)
