"""Writes the saved CPU results into the tables of docs/performance.md, and draws the README's chart."""

import json
import re
import statistics
from itertools import groupby
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.cases import HEADLINE

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parent.parent / "docs"
CHARTED = {
    "nms: 1,000 clustered": "nms, 1,000 boxes",
    "nms: 10,000 clustered": "nms, 10,000 boxes",
    "batched_nms: 5,000 in 80 classes": "batched_nms, 5,000 boxes",
    "box_iou: 2,000 x 2,000": "box_iou, 2,000 x 2,000",
    "match_priors: batch 32, up to 8 truths": "match_priors, batch 32",
    "decode_boxes: batch 32": "decode_boxes, batch 32",
    "multibox_loss: batch 32, 20 classes": "multibox_loss with backward, batch 32",
    "ssd_detect: batch 32, 20 classes": "ssd_detect, batch 32",
    "multiclass_nms: 8 x 8,400 x 80": "multiclass_nms, batch 8",
}


def figure(value):
    """Three significant digits, without an exponent."""
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def milliseconds(seconds):
    return "" if seconds is None else figure(1000 * seconds)


def times(ratio):
    return f"{ratio:,.0f}x" if ratio >= 10 else f"{ratio:.1f}x"


def job(name):
    return re.sub(r"^(\w+):", r"`\1`,", name)


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def own_time(row):
    """The slower of fastdet's forms."""
    return max(seconds for name, seconds in row.items() if name.startswith("fastdet"))


def fastest_peer(row):
    """Another library, or the reference backend where no other has the operator."""
    return min((name for name in row if not re.search("fastdet|reference", name)), key=row.get, default="reference")


def setting(results):
    facts = results["setting"]
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    machine = f"{facts['processor']}, {facts['threads']} threads, {facts['instruction sets'].split(',')[0]}"
    return f"Measured on {machine}, {facts['system']}, built with {facts['compiler']}.\nVersions: {versions}."


def headline(results):
    def cells(case):
        row = results["headline"][case.name]
        ours, peer = own_time(row), fastest_peer(row)
        reached = row[case.goal_peer or peer] / ours
        goal = f"{case.goal:g}x" + (f" {case.goal_peer}, reached {times(reached)}" if case.goal_peer else "")
        goal += ", **missed**" * (reached < case.goal)
        others = (milliseconds(row.get(name)) for name in ("torchvision", "reference", "compiled reference"))
        return (
            job(case.name),
            milliseconds(ours),
            *others,
            f"{peer} {milliseconds(row[peer])}",
            times(row[peer] / ours),
            goal,
        )

    header = ["Job", "fastdet", "torchvision", "Reference", "Compiled reference", "Fastest peer", "Ratio", "Goal"]
    return table(header, [cells(case) for case in HEADLINE if case.name in results["headline"]])


def sweep(results):
    def operator_of(name):
        return name.partition(":")[0]

    def cells(operator, names):
        rows = {name.partition(": ")[2]: results["sweep"][name] for name in names}
        sets = results["setting"]["instruction sets"].split(", ")
        peers = {label: row.get("torchvision", row.get("reference")) for label, row in rows.items()}
        ratios = {label: peer / rows[label][sets[0]] for label, peer in peers.items() if peer}
        worst = min(ratios, key=ratios.get)
        share = min(row[sets[0]] / row.get("avx2", row[sets[0]]) for row in rows.values())
        baseline = min(peer / rows[label]["baseline"] for label, peer in peers.items() if peer)
        return (
            f"`{operator}`",
            str(len(rows)),
            times(statistics.median(ratios.values())),
            f"{times(ratios[worst])} ({worst})",
            times(baseline),
            f"{share:.0%}" if "avx512" in sets else "",
        )

    header = ["Operator", "Cases", "Median ratio", "Lowest ratio", "Lowest on the baseline", "AVX2's lowest share"]
    return table(header, [cells(*group) for group in groupby(sorted(results["sweep"], key=operator_of), operator_of)])


def memory(results):
    rows = [
        (job(name), f"{row['bytes'] / 1e6:.1f}" if row["bytes"] > 1e6 else "under 1")
        for name, row in results["memory"].items()
    ]
    return table(["Job", "MB beyond inputs and outputs"], rows)


def start_up(results):
    return table(["Step", "ms"], [(name, milliseconds(row["seconds"])) for name, row in results["start-up"].items()])


def models(results):
    def cells(name, row):
        peers = (f"{figure(row[peer])} ({times(row['fastdet'] / row[peer])})" for peer in peer_names)
        return job(name), figure(row["fastdet"]), *peers

    peer_names = ("torchvision", "torchvision tuned")
    rows = [cells(*item) for item in results["images per second"].items()]
    return table(["Images per second", "fastdet", *peer_names], rows)


def phases(results):
    names = ("loading", "forward", "loss", "backward", "optimiser")
    rows = [(name, *(milliseconds(row[phase]) for phase in names)) for name, row in results["phases"].items()]
    return table(["ms per training step", *names], rows)


def draw_chart(results, path):
    rows = [results["headline"][name] for name in CHARTED]
    chart = Figure(figsize=(8.4, 4.8), layout="constrained")
    axes = chart.subplots()
    series = (("torchvision", "#1f5fa8", lambda row: "torchvision"), ("the fastest peer", "#9cc3e6", fastest_peer))
    for index, (label, colour, peer_of) in enumerate(series):
        ratios = [row[peer_of(row)] / own_time(row) for row in rows]
        places = [place + 0.4 * index - 0.2 for place in range(len(rows))]
        bars = axes.barh(places, [ratio - 1 for ratio in ratios], 0.38, left=1, color=colour, label=f"against {label}")
        peers = [peer_of(row).split(" parallel")[0] if index else "" for row in rows]
        axes.bar_label(
            bars, [f"{times(r)} {peer}" for r, peer in zip(ratios, peers, strict=True)], padding=3, fontsize=8
        )
    axes.set(xscale="log", xlim=(1, 1000), ylim=(len(rows) - 0.4, -0.6))
    axes.set_yticks(range(len(rows)), CHARTED.values())
    axes.set_xticks([1, 10, 100, 1000], ["1x", "10x", "100x", "1,000x"])
    axes.set_title(f"fastdet's speed-up on a CPU, with {results['setting']['threads']} threads", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    chart.legend(loc="outside lower right", ncols=2, frameon=False)
    with rc_context({"svg.hashsalt": "fastdet", "svg.fonttype": "none"}):
        chart.savefig(path, metadata={"Date": None})


def replace_block(page, name, text):
    """Put the text between the page's `<!-- name -->` and the next `<!-- end -->`."""
    before, marker, rest = page.partition(f"<!-- {name} -->")
    if not marker:
        raise ValueError(f"the page has no block named {name!r}")
    return f"{before}{marker}\n{text}\n{rest[rest.index('<!-- end -->') :]}"


def main():
    results = json.loads((RESULTS / "cpu.json").read_text())
    path = DOCS / "performance.md"
    page = path.read_text()
    for block in (setting, headline, sweep, memory, start_up, models, phases):
        page = replace_block(page, f"cpu {block.__name__}", block(results))
    path.write_text(page)
    draw_chart(results, DOCS / "speed.svg")


if __name__ == "__main__":
    main()
