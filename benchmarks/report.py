"""Writes the saved CPU results into docs/performance.md and its chart, and prints the goals that were missed."""

import json
import re
import statistics
from itertools import groupby
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.cases import LAYOUTS
from benchmarks.conftest import RESULTS
from benchmarks.ops import all_benchmarks, all_cases

DOCS = Path(__file__).parent.parent / "docs"
BOTH_SIDES = "plain seconds", "accelerated seconds"
RUNTIMES = "ONNX Runtime", "OpenVINO"
HOST_COLUMNS = ["ms before", "After", "Ratio", "Box work before, ms", "After"]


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
    if not rows:
        return "Not measured."
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def own_time(row, build="fastdet"):
    """The slower of fastdet's forms."""
    return max((seconds for name, seconds in row.items() if name.startswith(build)), default=None)


def fastest_peer(row):
    """Another library or plain PyTorch, eager or compiled."""
    return min((name for name in row if not is_ours(name)), key=row.get)


def fastest_library(row):
    """Against which goals are set. It is the reference where no other library has the operator."""
    return min(
        (name for name in row if not re.search("fastdet|avx2|reference|compiled", name)),
        key=row.get,
        default="reference",
    )


def setting(results):
    facts = results["setting"]
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    machine = f"{facts['processor']}, {facts['threads']} threads, {facts['instruction sets'].split(',')[0]}"
    build = f"{facts['system']}, built with {facts['compiler']}"
    return f"Measured on {machine}, {build}, with seed {facts['seed']}.\nVersions: {versions}."


def rows_with(results, section, *columns):
    """A row that lacks a figure is from a run that failed, which `failures` tells."""
    return {name: row for name, row in results.get(section, {}).items() if all(column in row for column in columns)}


def measured_cases(results):
    rows = {name: row for name, row in rows_with(results, "headline", "fastdet").items() if not all(map(is_ours, row))}
    return [(case, rows[case.name]) for case in all_cases("headline") if case.name in rows]


def is_ours(name):
    return name.startswith(("fastdet", "avx2"))


def failures(results):
    lines = [f"- {job(name)}: {', '.join(row)}" for name, row in results.get("failed", {}).items()]
    return "\n".join(
        ["**These failed to run, or failed their check, so their rows are unconfirmed:**", "", *lines]
    ) * bool(lines)


def missed_goals(results):
    """A goal holds with AVX2 too, and includes being ahead of every alternative."""
    for case, row in measured_cases(results):
        peer = case.goal_peer or fastest_library(row)
        for build in ("fastdet", "avx2"):
            if ours := own_time(row, build):
                if case.goal and peer in row and row[peer] / ours < case.goal:
                    yield f"{case.name}: {build} is {times(row[peer] / ours)} {peer}, short of {case.goal:g}x"
                if row[fastest_peer(row)] < ours:
                    yield f"{case.name}: {build} is behind {fastest_peer(row)}"
    for name, row in rows_with(results, "host training", *BOTH_SIDES).items():
        if (share := row["accelerated box seconds"] / row["accelerated seconds"]) >= 0.01:
            yield f"{name}: box work is {share:.1%} of an accelerated step, not under 1%"
    for name, row in rows_with(results, "host validation", *BOTH_SIDES).items():
        if "val()" in name and (ratio := row["plain seconds"] / row["accelerated seconds"]) < 2:
            yield f"{name}: {times(ratio)}, short of 2x"


def headline(results):
    def cells(case, row):
        ours, best, library = own_time(row), fastest_peer(row), fastest_library(row)
        ratios = (times(row[best] / seconds) if seconds else "" for seconds in (ours, own_time(row, "avx2")))
        uncompiled = "" if library in ("reference", best) else f"{library} {milliseconds(row[library])}"
        return job(case.name), milliseconds(ours), f"{best} {milliseconds(row[best])}", *ratios, uncompiled

    header = ["Job", "fastdet, ms", "Fastest alternative, ms", "Ratio", "With AVX2", "Fastest library, if another, ms"]
    return table(header, [cells(*measured) for measured in measured_cases(results)])


def layouts(results):
    """Each layout's time over a contiguous input's, with whichever of AVX-512 and AVX2 that is more."""
    sets = [name for name in results["setting"]["instruction sets"].split(", ") if name != "baseline"] or ["baseline"]

    def cells(name, contiguous, *others):
        ratios = [max(row[build] / contiguous[build] for build in sets) for row in others]
        texts = [f"{ratio:.2f}" for ratio in ratios]
        return job(name), milliseconds(contiguous[sets[0]]), *texts

    names = [f"{each.operator}: {each.typical.label}" for each in all_benchmarks() if each.typical]
    measured = {name: [results.get("sweep", {}).get(f"{name}, {layout}") for layout in LAYOUTS] for name in names}
    header = ["Job", "Contiguous, ms", "Permuted", "Channels-first"]
    return table(
        header,
        [cells(name, *rows) for name, rows in measured.items() if all(row and set(sets) <= set(row) for row in rows)],
    )


def sweep(results):
    def operator_of(name):
        return name.partition(":")[0]

    def cells(operator, names):
        rows = {name.partition(": ")[2]: measured[name] for name in names}
        peers = {label: row.get("torchvision", row.get("reference")) for label, row in rows.items()}
        ratios = {label: peer / rows[label][sets[0]] for label, peer in peers.items() if peer}
        if not ratios:
            return f"`{operator}`", str(len(rows)), *[""] * 4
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

    sets = results["setting"]["instruction sets"].split(", ")
    measured = rows_with(results, "sweep", *sets)
    header = ["Operator", "Cases", "Median ratio", "Lowest ratio", "Lowest on the baseline", "AVX2's lowest share"]
    return table(header, [cells(*group) for group in groupby(sorted(measured, key=operator_of), operator_of)])


def memory(results):
    rows = [
        (job(name), f"{row['bytes'] / 1e6:.1f}" if row["bytes"] > 1e6 else "under 1")
        for name, row in rows_with(results, "memory").items()
    ]
    return table(["Job", "MB beyond inputs and outputs"], rows)


def start_up(results):
    return table(
        ["Step", "ms"], [(name, milliseconds(row["seconds"])) for name, row in rows_with(results, "start-up").items()]
    )


def models(results):
    rows = [
        (job(name), figure(row["fastdet"]), figure(row["torchvision"]), f"{row['fastdet'] / row['torchvision']:.2f}x")
        for name, row in rows_with(results, "models", "fastdet", "torchvision").items()
    ]
    return table(["Images per second", "fastdet", "torchvision", "Ratio"], rows)


def _speeds(results, title, columns, extra_header, extra):
    """The first column's ratio is against the faster of the last two, which are the runtimes."""

    def cells(name, row):
        rivals = [row[column] for column in columns[-2:] if column in row]
        speeds = (figure(row[column]) if column in row else "" for column in columns)
        return name, *speeds, f"{row[columns[0]] / max(rivals):.2f}x" if rivals else "", extra(row)

    rows = [cells(*item) for item in rows_with(results, "deployment", "fastdet ONNX", columns[0]).items()]
    return table([title, *(column.removesuffix(" int8") for column in columns), "Ratio", extra_header], rows)


def deployment(results):
    def in_bfloat16(row):
        return figure(row["fastdet bfloat16"]) if "fastdet bfloat16" in row else ""

    columns = ["fastdet", "fastdet ONNX", *RUNTIMES]
    return _speeds(results, "Images per second in float32", columns, "fastdet in bfloat16", in_bfloat16)


def int8(results):
    def gain(row):
        return f"{row['fastdet int8'] / row['fastdet ONNX']:.2f}x"

    columns = [f"{name} int8" for name in ("fastdet", *RUNTIMES)]
    costs = [
        f"For a model trained on BCCD, int8 takes AP from {row['AP float32']:.3f} to {row['AP int8']:.3f}, at "
        f"{times(row['speed-up'])} the speed in ONNX Runtime."
        for row in rows_with(results, "int8", "speed-up").values()
    ]
    return "\n\n".join([_speeds(results, "Images per second in int8", columns, "Over fastdet ONNX", gain), *costs])


def phases(results):
    names = ("loading", "forward", "loss", "backward", "optimiser")
    rows = [
        (name, *(milliseconds(row.get(phase)) for phase in names))
        for name, row in rows_with(results, "step phases").items()
    ]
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
        for name, row in rows_with(results, "host training", "plain bytes", "accelerated bytes").items()
    ]
    measured = rows_with(results, "host training", *BOTH_SIDES)
    small = [name for name, row in measured.items() if row["plain seconds"] < 1.1 * row["accelerated seconds"]]
    verdict = (
        f"\n\n**The step gains less than a tenth in {len(small)} of these {len(measured)} jobs**: {'; '.join(small)}."
    )
    return table(["Training step", *HOST_COLUMNS, "Peak MB before", "After"], rows) + verdict * bool(small)


def host_validation(results):
    rows = [(name, *_before_and_after(row)) for name, row in rows_with(results, "host validation", *BOTH_SIDES).items()]
    return table(["Validation", *HOST_COLUMNS], rows)


def draw_chart(results, path):
    """Every row of the headline table, in its order."""
    rows = {case.name.replace(":", ",", 1): row for case, row in measured_cases(results)}
    ratios = [row[fastest_peer(row)] / own_time(row) for row in rows.values()]
    chart = Figure(figsize=(9, 1 + 0.21 * len(rows)), layout="constrained")
    axes = chart.subplots()
    bars = axes.barh(list(rows), [ratio - 1 for ratio in ratios], 0.7, left=1, color="#1f5fa8")
    labels = [f"{times(ratio)} {fastest_peer(row)}" for ratio, row in zip(ratios, rows.values(), strict=True)]
    for bar, ratio, label in zip(bars, ratios, labels, strict=True):
        place = max(ratio, 1), bar.get_center()[1]
        axes.annotate(label, place, (3, 0), textcoords="offset points", va="center", fontsize=8.5)
    axes.set(xscale="log", xlim=(min(1, 0.9 * min(ratios)), 30_000), ylim=(len(rows) - 0.3, -0.7))
    axes.set_xticks([1, 10, 100, 1000], ["1x", "10x", "100x", "1,000x"])
    axes.minorticks_off()
    axes.tick_params(labelsize=8.5, labeltop=True, length=0)
    axes.grid(axis="x", color="0.88")
    axes.set_axisbelow(True)
    axes.spines[:].set_visible(False)
    chart.suptitle(
        f"fastdet's speed-up over the fastest alternative, on a CPU with {results['setting']['threads']} threads"
    )
    with rc_context({"svg.hashsalt": "fastdet", "svg.fonttype": "none"}):
        chart.savefig(path, metadata={"Date": None})


def replace_block(page, name, text):
    """Put the text between the page's `<!-- name -->` and the next `<!-- end -->`."""
    before, marker, rest = page.partition(f"<!-- {name} -->")
    if not marker:
        raise ValueError(f"the page has no block named {name!r}")
    return f"{before}{marker}\n{text}\n{rest[rest.index('<!-- end -->') :]}"


BLOCKS = (
    setting,
    failures,
    host_training,
    host_validation,
    models,
    phases,
    deployment,
    int8,
    headline,
    sweep,
    layouts,
    memory,
    start_up,
)


def main():
    results = json.loads((RESULTS / "cpu.json").read_text())
    path = DOCS / "performance.md"
    page = path.read_text()
    for block in BLOCKS:
        page = replace_block(page, f"cpu {block.__name__}", block(results))
    path.write_text(page)
    if measured_cases(results):
        draw_chart(results, DOCS / "speed.svg")
    print("\n".join(missed_goals(results)) or "Every goal is met.")
    print(failures(results))


if __name__ == "__main__":
    main()
