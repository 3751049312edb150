"""Runs the CPU benchmarks, and writes their results into the docs. Other options, such as `-k nms`, go to pytest."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

FOLDER = Path(__file__).parent
PARTS = sorted(path.stem.removeprefix("test_") for path in FOLDER.glob("test_*.py"))
# fastdet's kernels ask for huge pages, so every library is given them. They would blur the small peaks of `footprint`.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def passes(part, options):
    command = [sys.executable, "-m", "pytest", FOLDER / f"test_{part}.py", "-q", "-rfE", "--tb=short", *options]
    started = time.perf_counter()
    status = subprocess.call(command, env=os.environ | ({} if part == "footprint" else HUGE_PAGES))
    print(f"{part} took {time.perf_counter() - started:.0f} s", flush=True)
    return status == 0


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, allow_abbrev=False)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    chosen, options = parser.parse_known_args()
    failed = [part for part in chosen.parts if not passes(part, options)]
    if subprocess.call([sys.executable, "-m", "benchmarks.report"]):
        failed.append("report")
    return f"Failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
