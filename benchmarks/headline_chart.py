"""Draws docs/headlines.svg from the table under "Speed" in the README. It needs matplotlib.

python benchmarks/headline_chart.py
"""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CHART = ROOT / "docs" / "headlines.svg"
FASTER, SLOWER = "#d9662b", "#6b7f99"


def headlines():
    """The device, the work, the ratio and the peer of each row."""
    section = (ROOT / "README.md").read_text(encoding="utf-8").partition("## Speed")[2].partition("\n## ")[0]
    return re.findall(r"^\| (.+?) \| (.+?) \| ([\d.]+)× (.+?) \|$", section.replace("`", ""), re.MULTILINE)


def draw(rows):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    ratios = [float(ratio) for _, _, ratio, _ in rows]
    figure = Figure(figsize=(10, 0.8 + 0.32 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = [FASTER if ratio >= 1 else SLOWER for ratio in ratios]
    axes.barh([f"{device}: {work}" for device, work, *_ in rows], [each - 1 for each in ratios], left=1, color=colours)
    for place, (_, _, ratio, peer) in enumerate(rows):
        axes.text(1.03 * max(1, float(ratio)), place, f"{ratio}× {peer}", verticalalignment="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.9 * min(1, *ratios), 2 * max(ratios)), xlabel="Speed over the peer")
    axes.set_xticks([1, 2, 4], ["1×", "2×", "4×"])
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.margins(y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    # Text stays text, and the same table gives the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "tilewright"}):
        figure.savefig(CHART, metadata={"Date": None})


if __name__ == "__main__":
    draw(headlines())
