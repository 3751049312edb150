"""Runs the CPU benchmarks, and writes their results into the docs. Other options, such as `-k nms`, go to pytest."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

FOLDER = Path(__file__).parent
# fastdet's kernels ask for huge pages, so where they race other code, all code is given them.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
PARTS = {
    "operators": HUGE_PAGES,
    "hosts": HUGE_PAGES,
    "models": HUGE_PAGES,
    "deployment": {},
    "footprint": {},
}


def passes(part, options):
    command = [sys.executable, "-m", "pytest", FOLDER / f"test_{part}.py", "-q", "-rfE", "--tb=short"]
    command += ["--benchmark-quiet", "--benchmark-columns=median", *options]
    started = time.perf_counter()
    status = subprocess.call(command, env=os.environ | PARTS[part])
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
