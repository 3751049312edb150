"""Writes the saved GPU results into the tables of docs/gpu.md."""

import json

from benchmarks.conftest import RESULTS
from benchmarks.ops import all_cases
from benchmarks.report import DOCS, figure, job, replace_block, table, times

BANDWIDTH = 3.0e12  # bytes per second that an H100 reaches in a plain copy
MODEL_GOALS = {"train": 2, "predict": 8}
REPLAY_GOALS = {"multibox_loss: batch 32, 20 classes": 100e-6, "ssd_detect: batch 32, 20 classes": 120e-6}
LEAST_SHARE_OF_BANDWIDTH = dict.fromkeys(
    ("box_iou: 20,000 x 20,000", "encode_boxes: batch 4,096", "decode_boxes: batch 4,096"), 0.8
)


def microseconds(seconds):
    return "" if seconds is None else figure(1e6 * seconds)


def slowest_cuda(row):
    return max((seconds for name, seconds in row.items() if name.startswith("cuda")), default=None)


def fastest_peer(row):
    return min((name for name in row if not name.startswith(("cuda", "triton"))), key=row.get, default=None)


def missed_goals(results):
    for case in all_cases("gpu_headline"):
        if case.goal and (row := results["wall"].get(case.name)):
            peer = case.goal_peer if case.goal_peer in row else fastest_peer(row)
            if (ratio := row[peer] / slowest_cuda(row)) < case.goal:
                yield f"{case.name}: {times(ratio)} {peer}, short of {case.goal:g}x"
    for name, row in results["replay"].items():
        ours = slowest_cuda(row)
        if ours > REPLAY_GOALS.get(name, ours) or row["bytes"] / BANDWIDTH < ours * LEAST_SHARE_OF_BANDWIDTH.get(
            name, 0
        ):
            yield f"{name}: {microseconds(ours)} µs when replayed"
    for name, row in results["images per second"].items():
        if (ratio := row["fastdet"] / row["torchvision"]) < MODEL_GOALS[name]:
            yield f"{name}: {times(ratio)} torchvision, short of {MODEL_GOALS[name]}x"


def setting(results):
    facts = results["setting"]
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    machine = f"{facts['gpu']} with {facts['threads']} cores of {facts['processor']}"
    return f"Measured on an {machine}.\nVersions: {versions}."


def wall_table(results, cases):
    def cells(case):
        row = results["wall"][case.name]
        ours, peer = slowest_cuda(row), fastest_peer(row)
        others = map(microseconds, map(row.get, ("triton", "torchvision", "reference", "compiled reference")))
        return job(case.name), microseconds(ours), *others, f"{times(row[peer] / ours)} {peer}" if peer else ""

    header = ["Job", "cuda", "triton", "torchvision", "Reference", "Compiled reference", "Ratio"]
    return table(header, [cells(case) for case in cases if case.name in results["wall"]])


def headline(results):
    return wall_table(results, all_cases("gpu_headline"))


def others(results):
    return wall_table(results, all_cases("gpu_others"))


def replay(results):
    def cells(name, row):
        floor, ours = row["bytes"] / BANDWIDTH, slowest_cuda(row)
        return job(name), microseconds(ours), microseconds(row["triton"]), microseconds(floor), f"{floor / ours:.0%}"

    header = ["Job", "cuda", "triton", "Floor", "cuda's share of bandwidth"]
    return table(header, [cells(*item) for item in results["replay"].items()])


def models(results):
    def cells(name, library):
        speed, ratio = speeds[name][library], speeds[name]["fastdet"] / speeds[name][library]
        idle = f"{results['idle share'][name][library]:.0%}"
        return f"`{name}`", library, figure(speed), idle, "" if library == "fastdet" else times(ratio)

    speeds = results["images per second"]
    rows = [cells(name, library) for name, row in speeds.items() for library in row]
    return table(["Job", "Library", "Images per second", "GPU idle", "Ratio"], rows)


def main():
    results = json.loads((RESULTS / "gpu.json").read_text())
    path = DOCS / "gpu.md"
    page = path.read_text()
    for block in (setting, headline, others, replay, models):
        page = replace_block(page, block.__name__, block(results))
    path.write_text(page)
    print("\n".join(missed_goals(results)) or "Every goal is met.")


if __name__ == "__main__":
    main()
