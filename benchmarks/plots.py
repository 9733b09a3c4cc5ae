"""The two pictures in the docs, from the rows of their benchmarks."""

from typing import Any

from benchmarks.harness import Row

_OURS = ("#d9480f", "#f59f00", "#862e0c", "#c2a878")
_OTHERS = ("#1c3d5a", "#4a7fa7", "#8fb3cf", "#b9c4cc", "#7d8790")


def time_to_loss(rows: list[Row], target: float, path: str) -> None:
    rows = [row for row in rows if row["seconds"]]
    links, sides = _distinct(rows, "Mbit/s"), _distinct(rows, "side")
    figure, (axes,) = _figure(1)
    width = 0.84 / len(sides)
    for index, (side, colour) in enumerate(_colours(sides).items()):
        own = [row for row in rows if row["side"] == side]
        places = [links.index(row["Mbit/s"]) + (index - (len(sides) - 1) / 2) * width for row in own]
        bars = axes.bar(places, [row["seconds"] for row in own], 0.92 * width, color=colour, label=side)
        axes.bar_label(bars, [f"{row['seconds']:,.0f}{'*' * (row['how'] == 'projected')}" for row in own], size=8)
    axes.set_xticks(range(len(links)), [link if isinstance(link, str) else f"{link:g} Mbit/s" for link in links])
    axes.set(
        yscale="log",
        ylabel="seconds (log scale)",
        xlabel="each worker's link, with delay unless unshaped; * projected from the step time",
    )
    axes.set_ylim(bottom=min(row["seconds"] for row in rows) / 3)
    axes.set_title(f"Time to a validation loss of {target}: 0.8M parameters, two CPU workers", loc="left")
    axes.legend(frameon=False, ncols=2, fontsize=9)
    _save(figure, path)


def loss_against_bytes(rows: list[Row], path: str) -> None:
    gap = "above dense AdamW, %"
    rows = [row for row in rows if gap in row and row["exchange"] in ("", "default", "leaner", "whitened")]
    whitened = {(row["job"], row["side"]) for row in rows if row["exchange"] == "whitened"}
    rows = [row for row in rows if row["exchange"] == "whitened" or (row["job"], row["side"]) not in whitened]
    jobs, sides = _distinct(rows, "job"), _distinct(rows, "side")
    figure, panels = _figure(len(jobs))
    lines = {}
    for side, colour in _colours(sides).items():
        is_ours = side.startswith("swarm")
        for job, axes in zip(jobs, panels, strict=True):
            own = sorted(
                (row["times fewer bytes"], row[gap]) for row in rows if (row["job"], row["side"]) == (job, side)
            )
            if own:
                (lines[side],) = axes.plot(*zip(*own, strict=True), "o-" if is_ours else "s", color=colour)
    for job, axes in zip(jobs, panels, strict=True):
        axes.set(xscale="log", xlim=(0.5, 2500), xlabel="times fewer bytes than dense fp32", title=job)
        axes.axhline(0, color=_OTHERS[0], linewidth=0.6)
        axes.grid(alpha=0.25)
    panels[0].set_ylabel("validation loss above dense AdamW, %")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False, fontsize=8)
    _save(figure, path)


def _colours(sides: list[str]) -> dict[str, str]:
    ours, others = iter(_OURS), iter(_OTHERS)
    return {side: next(ours if side.startswith("swarm") else others) for side in sides}


def _distinct(rows: list[Row], column: str) -> list[Any]:
    return list(dict.fromkeys(row[column] for row in rows))


def _figure(panels: int) -> tuple[Any, Any]:
    import matplotlib.figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "swarm", "font.family": "sans-serif"})
    figure = matplotlib.figure.Figure(figsize=(8.5, 3.8), layout="constrained")
    row = figure.subplots(1, panels, sharey=True, squeeze=False)[0]
    for axes in row:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, row


def _save(figure: Any, path: str) -> None:
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)
