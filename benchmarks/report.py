"""Writes the saved CPU results into the tables of docs/performance.md, and draws the README's chart."""

import json
import re
import statistics
from itertools import groupby
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.cases import LAYOUTS
from benchmarks.ops import all_benchmarks, all_cases

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parent.parent / "docs"
HOST_COLUMNS = ["ms before", "After", "Ratio", "Box work before, ms", "After"]
CHARTED = {
    "task_aligned_loss: YOLO11, batch 16, 4 to 60 truths": "YOLO11's loss with backward, batch 16",
    "focal_loss: RetinaNet's whole loss, up to 16 truths": "RetinaNet's loss with backward, batch 2",
    "match_queries: batch 16, up to 16 truths": "DETR's matcher, batch 16",
    "multiclass_nms: YOLO's prediction, 16 x 84 x 8,400": "YOLO's NMS in prediction, batch 16",
    "rotated nms: 5,000 clustered": "rotated nms, 5,000 boxes",
    "soft_nms: 5,000 clustered, gaussian": "soft_nms, 5,000 boxes",
    "nms: 1,000 clustered": "nms, 1,000 boxes",
    "nms: 10,000 clustered": "nms, 10,000 boxes",
    "batched_nms: 5,000 in 80 classes": "batched_nms, 5,000 boxes",
    "box_iou: 2,000 x 2,000": "box_iou, 2,000 x 2,000",
    "decode_boxes: batch 32": "decode_boxes, batch 32",
    "multibox_loss: batch 32, 20 classes": "multibox_loss with backward, batch 32",
    "ssd_detect: batch 32, 20 classes": "ssd_detect, batch 32",
}


def figure(value):
    """Three significant digits, without an exponent."""
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def milliseconds(seconds):
    return "" if seconds is None else figure(1000 * seconds)


def times(ratio):
    return f"{ratio:,.0f}x" if ratio >= 10 else f"{ratio:.1f}x"


def job(name):
    return re.sub(r"(\w+):", r"`\1`,", name, count=1)


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def own_time(row, build="fastdet"):
    """The slower of fastdet's forms."""
    return max((seconds for name, seconds in row.items() if name.startswith(build)), default=None)


def fastest_peer(row):
    """Another library, or plain PyTorch."""
    return min((name for name in row if not re.match("fastdet|avx2", name)), key=row.get)


def fastest_library(row):
    """Against which goals are set. It is the reference where no other library has the operator."""
    return min(
        (name for name in row if not re.search("fastdet|avx2|reference", name)), key=row.get, default="reference"
    )


def setting(results):
    facts = results["setting"]
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    machine = f"{facts['processor']}, {facts['threads']} threads, {facts['instruction sets'].split(',')[0]}"
    return f"Measured on {machine}, {facts['system']}, built with {facts['compiler']}.\nVersions: {versions}."


def measured_cases(results):
    return [
        (case, results["headline"][case.name]) for case in all_cases("headline") if case.name in results["headline"]
    ]


def missed_goals(results):
    """A goal holds with AVX2 too, and includes being ahead of the reference in both its forms."""
    for case, row in measured_cases(results):
        peer = case.goal_peer or fastest_library(row)
        for build in ("fastdet", "avx2"):
            if ours := own_time(row, build):
                if case.goal and row[peer] / ours < case.goal:
                    yield f"{case.name}: {build} is {times(row[peer] / ours)} {peer}, short of {case.goal:g}x"
                if any(seconds < ours for name, seconds in row.items() if name.endswith("reference")):
                    yield f"{case.name}: {build} is behind the reference"
    for name, row in results.get("host training", {}).items():
        if (share := row["accelerated box seconds"] / row["accelerated seconds"]) >= 0.01:
            yield f"{name}: box work is {share:.1%} of an accelerated step, not under 1%"
    for name, row in results.get("host validation", {}).items():
        if "val()" in name and (ratio := row["plain seconds"] / row["accelerated seconds"]) < 2:
            yield f"{name}: {times(ratio)}, short of 2x"


def headline(results):
    def cells(case, row):
        ours, with_avx2 = own_time(row), own_time(row, "avx2")
        library, best = fastest_library(row), row[fastest_peer(row)]
        others = map(milliseconds, map(row.get, ("torchvision", "reference", "compiled reference")))
        named = "" if library == "reference" else f"{library} {milliseconds(row[library])}"
        ratios = (times(best / seconds) if seconds else "" for seconds in (ours, with_avx2))
        return job(case.name), milliseconds(ours), milliseconds(with_avx2), *others, named, *ratios

    header = ["Job", "fastdet", "With AVX2", "torchvision", "Reference", "Compiled reference", "Fastest library"]
    return table([*header, "Ratio", "With AVX2"], [cells(*measured) for measured in measured_cases(results)])


def layouts(results):
    """Each layout's time over a contiguous input's, with whichever of AVX-512 and AVX2 that is more."""
    sets = [name for name in results["setting"]["instruction sets"].split(", ") if name != "baseline"] or ["baseline"]

    def cells(name, contiguous, *others):
        ratios = [max(row[build] / contiguous[build] for build in sets) for row in others]
        texts = [f"{ratio:.2f}" for ratio in ratios]
        return job(name), milliseconds(contiguous[sets[0]]), *texts

    names = [f"{each.operator}: {each.typical.label}" for each in all_benchmarks() if each.typical]
    measured = {name: [results["sweep"].get(f"{name}, {layout}") for layout in LAYOUTS] for name in names}
    header = ["Job", "Contiguous, ms", "Permuted", "Channels-first"]
    return table(header, [cells(name, *rows) for name, rows in measured.items() if all(rows)])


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


def _before_and_after(row):
    plain, ours = row["plain seconds"], row["accelerated seconds"]
    boxes = [
        f"{milliseconds(row[f'{side} box seconds'])} ({row[f'{side} box seconds'] / row[f'{side} seconds']:.1%})"
        for side in ("plain", "accelerated")
    ]
    return milliseconds(plain), milliseconds(ours), f"{plain / ours:.2f}x", *boxes


def host_training(results):
    rows = [
        (name, *_before_and_after(row), figure(row["plain bytes"] / 1e6), figure(row["accelerated bytes"] / 1e6))
        for name, row in results.get("host training", {}).items()
    ]
    return table(["Training step", *HOST_COLUMNS, "Peak MB before", "After"], rows)


def host_validation(results):
    rows = [(name, *_before_and_after(row)) for name, row in results.get("host validation", {}).items()]
    return table(["Validation", *HOST_COLUMNS], rows)


def draw_chart(results, path):
    rows = [results["headline"][name] for name in CHARTED]
    chart = Figure(figsize=(8.4, 6.4), layout="constrained")
    axes = chart.subplots()
    series = (
        ("the usual library", "#1f5fa8", lambda row: "torchvision" if "torchvision" in row else fastest_library(row)),
        ("the fastest alternative, plain PyTorch included", "#9cc3e6", fastest_peer),
    )
    for index, (label, colour, peer_of) in enumerate(series):
        ratios = [row[peer_of(row)] / own_time(row) for row in rows]
        places = [place + 0.4 * index - 0.2 for place in range(len(rows))]
        bars = axes.barh(places, [ratio - 1 for ratio in ratios], 0.38, left=1, color=colour, label=f"against {label}")
        peers = [re.sub(" parallel| by image", "", peer_of(row)) for row in rows]
        axes.bar_label(
            bars, [f"{times(r)} {peer}" for r, peer in zip(ratios, peers, strict=True)], padding=3, fontsize=8
        )
    axes.set(xscale="log", xlim=(1, 5000), ylim=(len(rows) - 0.4, -0.6))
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
    for block in (setting, headline, sweep, layouts, memory, start_up, models, phases, host_training, host_validation):
        page = replace_block(page, f"cpu {block.__name__}", block(results))
    path.write_text(page)
    draw_chart(results, DOCS / "speed.svg")
    print("\n".join(missed_goals(results)) or "Every goal is met.")


if __name__ == "__main__":
    main()
