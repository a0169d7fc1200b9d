"""Draws step.py's comparisons as the README's chart."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure

from scenes import Comparison

ROWS = {"": "bf16", ", clipping": "bf16, clipping", ", mixed": "fp32 masters\nand moments"}
BARS = {"offstep": "offstep", "torch": "torch fused AdamW", "DeepSpeed": "DeepSpeedCPUAdam"}


def draw(comparisons: list[Comparison], title: str, path: Path) -> None:
    found = {(one["ours"], one["theirs"]): one for one in comparisons}
    figure = Figure(figsize=(7.2, 3.6), layout="constrained")
    axes = figure.subplots()
    legend = {}
    for row, variant in enumerate(ROWS):
        ours = f"offstep{variant}"
        peers = {name: found[key] for name in BARS if (key := (ours, name + variant)) in found}
        if not peers:
            continue
        # A peer's bar is ours times the ratio, which holds even if they ran in different heats.
        our_time = 1e3 * next(iter(peers.values()))["our_seconds"]
        for place, (name, label) in enumerate(BARS.items()):
            if name != "offstep" and name not in peers:
                continue
            ratio = peers[name]["speed"] if name in peers else 1
            color = ("#1a7f5a", "#8a94a0", "#c3c9d0")[place]
            bar = axes.barh(row + 0.27 * (place - 1), our_time * ratio, 0.25, color=color)
            axes.bar_label(bar, [f"{ratio:.1f}x" if place else f"{our_time:.0f} ms"], padding=3)
            legend[label] = bar[0]
    axes.set_yticks(range(len(ROWS)), list(ROWS.values()))
    axes.set_xlabel("milliseconds a step (shorter is better)")
    axes.set_title(title, fontsize=10)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(legend.values(), list(legend), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)
