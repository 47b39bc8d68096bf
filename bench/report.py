"""The benchmark's results as a table and a chart."""

from pathlib import Path

from rich.console import Console
from rich.table import Table

Results = dict[str, dict[str, dict[str, float]]]  # model → engine → figure → value


def show(results: Results) -> None:
    for model, engines in results.items():
        table = Table("", *engines, title=model)
        for name in dict.fromkeys(name for figures in engines.values() for name in figures):
            table.add_row(name, *(f"{figures[name]:.4g}" if name in figures else "" for figures in engines.values()))
        Console().print(table)


def chart(results: Results, title: str, path: Path) -> None:
    """One stream's speed, for every model and engine."""
    from matplotlib.figure import Figure

    bars = [
        (f"{model}: {engine}", next(value for name, value in figures.items() if name.startswith("one stream")), engine)
        for model, engines in results.items()
        for engine, figures in engines.items()
    ]
    figure = Figure(figsize=(8, 1.2 + 0.4 * len(bars)), layout="constrained")
    axes = figure.subplots()
    colours = ["#d9480f" if engine == "cogmill" else "#adb5bd" for *_, engine in bars]
    axes.bar_label(axes.barh([bar[0] for bar in bars], [bar[1] for bar in bars], color=colours), fmt="%.0f", padding=3)
    axes.invert_yaxis()
    axes.set(xlabel="tokens a second, one stream", title=title)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110, metadata={"Software": None})
