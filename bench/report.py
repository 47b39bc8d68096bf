"""The benchmark's results as a table and a chart."""

from pathlib import Path

from rich.console import Console
from rich.table import Table

Results = dict[str, dict[str, dict[str, float]]]  # model → engine → figure → value
BANDWIDTH = "share of the memory's bandwidth, one stream"
RATES = {"30b-a3b": 250, "qwen3.5-9b": 280, "gpt-oss-20b": 300}  # tokens/s that one stream should reach on an H100
_OVER_GPTQ = {"awq": 0.97, "q4_k_m": 0.85}


def show(results: Results) -> None:
    for model, engines in results.items():
        peers = [name for name in engines if name != "cogmill"]
        table = Table("", *engines, *(f"speed over {peer}" for peer in peers), title=model)
        for name in dict.fromkeys(name for figures in engines.values() for name in figures):
            values = [figures.get(name) for figures in engines.values()]
            values += [speed_ratio(name, engines["cogmill"], engines[peer]) for peer in peers]
            table.add_row(name, *("" if value is None else f"{value:.4g}" for value in values))
        Console().print(table)


def speed_ratio(name: str, ours: dict[str, float], theirs: dict[str, float]) -> float | None:
    """How many times as fast we are, if the figure is a rate or a time that both engines have."""
    if name not in ours or name not in theirs:
        return None
    if name.endswith("(tokens/s)"):
        return ours[name] / theirs[name]
    return theirs[name] / ours[name] if name.endswith("(ms)") else None


def targets(results: Results) -> list[tuple[str, float, float]]:
    """Each target that these results bear on: what it is, the figure, and the least that an H100 should give."""
    ours = {model: engines["cogmill"] for model, engines in results.items()}
    found = []
    for model, figures in ours.items():
        shape, _, layout = model.rpartition("-")
        if layout in _OVER_GPTQ and (gptq := ours.get(f"{shape}-gptq")):
            share = _one_stream(figures) / _one_stream(gptq)
            found.append((f"{model}: one stream over GPTQ's", share, _OVER_GPTQ[layout]))
        if layout == "q4_k_m" and (peer := results[model].get("llama-cpp-python")):
            found.append((f"{model}: one stream over llama.cpp's", _one_stream(figures) / _one_stream(peer), 1.3))
        if layout == "fp8" and BANDWIDTH in figures:
            found.append((f"{model}: {BANDWIDTH}", figures[BANDWIDTH], 0.65))
        if shape in RATES:
            found.append((f"{model}: one stream (tokens/s)", _one_stream(figures), RATES[shape]))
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
