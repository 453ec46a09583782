"""Draws docs/speed.svg from the tables that `compare` made for docs/performance.md. Run it with the peers' Python."""

import argparse
import re

from benchmarks import ROOT

DOCS = ROOT / "docs"
WORKLOADS = "Decode", "Sampled", "Batch", "Prefill"
TABLE = re.compile(r"^### (.+)\n\n\| Engine \| Decode .*\n.*\n((?:\|.*\n)+)", re.MULTILINE)


def tables_in(text: str) -> list[tuple[str, list[list[str]]]]:
    """Each table's title, and its engines' rows as cells. Bold rows only sum those up."""
    tables = []
    for title, body in TABLE.findall(text):
        lines = [line for line in body.splitlines() if "**" not in line]
        tables.append((title, [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]))
    return tables


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    import matplotlib.pyplot as plt  # only the peers' environment has it

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "launch", "font.size": 9}
    tables = tables_in((DOCS / "performance.md").read_text("utf-8"))
    figure, grid = plt.subplots(
        len(tables), len(WORKLOADS), figsize=(11, 2.1 * len(tables)), sharey="row", layout="constrained"
    )
    for (title, rows), row in zip(tables, grid, strict=True):
        lines = rows[::-1]
        colours = ["#2563eb" if line[0].startswith("launch") else "#a1a1aa" for line in lines]
        for column, (workload, axes) in enumerate(zip(WORKLOADS, row, strict=True), 1):
            bars = axes.barh([line[0] for line in lines], [float(line[column] or 0) for line in lines], color=colours)
            axes.bar_label(bars, [line[column] for line in lines], padding=2)
            axes.set(xticks=[], frame_on=False)
            axes.set_title(f"{title.replace('`', '')}: {workload.lower()}", loc="left", fontsize=9, fontweight="bold")
            axes.margins(x=0.2)
            axes.tick_params(length=0)
    figure.supxlabel("Tokens a second. Each panel has its own scale.", fontsize=9)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})
