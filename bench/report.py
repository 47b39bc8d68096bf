"""The benchmark's results as a table and a chart."""

from pathlib import Path

from rich.console import Console
from rich.table import Table

Results = dict[str, dict[str, dict[str, float]]]  # model → engine → figure → value
BANDWIDTH = "share of copy bandwidth, one stream"


def show(results: Results) -> None:
    for model, engines in results.items():
        table = Table("", *engines, title=model)
        for name in dict.fromkeys(name for figures in engines.values() for name in figures):
            table.add_row(name, *(f"{figures[name]:.4g}" if name in figures else "" for figures in engines.values()))
        Console().print(table)


def targets(results: Results) -> list[tuple[str, float, float]]:
    """Each target that these results bear on: what it is, the figure, and the least that an H100 should give."""
    ours = {model: engines["cogmill"] for model, engines in results.items()}
    found = []
    for model, figures in ours.items():
        if model.endswith("-awq") and (gptq := ours.get(f"{model.removesuffix('awq')}gptq")):
            found.append((f"{model}: one stream over GPTQ's", _one_stream(figures) / _one_stream(gptq), 0.97))
        if model.endswith("-fp8") and BANDWIDTH in figures:
            found.append((f"{model}: {BANDWIDTH}", figures[BANDWIDTH], 0.65))
        if model.startswith("30b-a3b-"):
            found.append((f"{model}: one stream (tokens/s)", _one_stream(figures), 250))
    return found


def show_targets(results: Results, machine: str) -> None:
    table = Table("", machine, "target on an H100", "", title="Targets")
    for name, figure, least in targets(results):
        table.add_row(name, f"{figure:.4g}", f"{least:g}", "met" if figure >= least else "missed")
    if table.rows:
        Console().print(table)


def _one_stream(figures: dict[str, float]) -> float:
    return next(value for name, value in figures.items() if name.startswith("one stream"))


def chart(results: Results, title: str, path: Path) -> None:
    """One stream's speed, for every model and engine."""
    from matplotlib.figure import Figure

    bars = [
        (f"{model}: {engine}", _one_stream(figures), engine)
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
