"""Writes the saved GPU results into the tables of docs/gpu.md."""

import json

from benchmarks.ops import all_cases
from benchmarks.report import DOCS, RESULTS, figure, job, replace_block, table, times

BANDWIDTH = 3.0e12  # bytes per second that an H100 reaches in a plain copy
MODEL_GOALS = {"train": 2, "predict": 4}


def microseconds(seconds):
    return "" if seconds is None else figure(1e6 * seconds)


def slowest_cuda(row):
    return max((seconds for name, seconds in row.items() if name.startswith("cuda")), default=None)


def goal_text(ratio, goal):
    return f"{goal:g}x" + ", **missed**" * (ratio < goal) if goal else ""


def setting(results):
    facts = results["setting"]
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    machine = f"{facts['gpu']} with {facts['threads']} cores of {facts['processor']}"
    return f"Measured on an {machine}.\nVersions: {versions}."


def wall_table(results, cases):
    def cells(case):
        row = results["wall"][case.name]
        peers = [name for name in row if not name.startswith(("cuda", "triton"))]
        peer = case.goal_peer if case.goal_peer in row else min(peers, key=row.get, default=None)
        ours = slowest_cuda(row)
        others = map(microseconds, map(row.get, ("triton", "torchvision", "reference", "compiled reference")))
        verdict = (f"{times(row[peer] / ours)} {peer}", goal_text(row[peer] / ours, case.goal)) if peer else ("", "")
        return job(case.name), microseconds(ours), *others, *verdict

    header = ["Job", "cuda", "triton", "torchvision", "Reference", "Compiled reference", "Ratio", "Goal"]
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
        verdict = ("", "") if library == "fastdet" else (times(ratio), goal_text(ratio, MODEL_GOALS[name]))
        return f"`{name}`", library, figure(speed), f"{results['idle share'][name][library]:.0%}", *verdict

    speeds = results["images per second"]
    rows = [cells(name, library) for name, row in speeds.items() for library in row]
    return table(["Job", "Library", "Images per second", "GPU idle", "Ratio", "Goal"], rows)


def main():
    results = json.loads((RESULTS / "gpu.json").read_text())
    path = DOCS / "gpu.md"
    page = path.read_text()
    for block in (setting, headline, others, replay, models):
        page = replace_block(page, block.__name__, block(results))
    path.write_text(page)


if __name__ == "__main__":
    main()
