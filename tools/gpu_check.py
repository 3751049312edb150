"""Build, test, sanitize and benchmark the GPU backends, offline. Each part leaves a log in the output folder."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = "build/gpu-check"
FAMILIES = sorted(path.parent.name for path in ROOT.glob("python_tests/ops/*/spec.py"))
PART_LIMIT_SECONDS = 8 * 60
PYTEST = [sys.executable, "-m", "pytest", "-q", "-rfE", "--tb=short", "--no-skips"]

Command = list[str]


def parts(backends: str, out: Path, workers: int) -> dict[str, list[Command]]:
    configure = ["cmake", "-G", "Ninja", "-B", BUILD, f"-DPython_EXECUTABLE={sys.executable}"]
    chosen = ["--backends", backends]
    suite = [*PYTEST, "python_tests/ops", *chosen, "--ignore=python_tests/ops/test_gpu.py", f"-n{workers}"]
    suite += ["--dist=worksteal", "-p", "no:benchmark"]
    benchmarks = ["env", f"FASTDET_BENCH_RESULTS={out}", sys.executable, "-m", "pytest", "-q", "--tb=short"]

    def sanitized(tool: str, *selection: str) -> Command:
        # Without torch's caching, each tensor is an allocation of its own, whose bounds the sanitizer knows.
        sanitizer = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", f"--tool={tool}"]
        options = ["--error-exitcode=1", "--target-processes=all", "--kernel-name-exclude=kns=_ZN2at"]
        return [*sanitizer, *options, *suite, "--ignore=python_tests/ops/test_tracing.py", *selection]

    # racecheck slows kernels about a thousandfold, so it takes a family at a time and leaves out the largest inputs.
    smaller = ["-k", "not (half_a_million or crowd_of_truths or test_random)"]
    return {
        "build": [[*configure, "-DCMAKE_CUDA_ARCHITECTURES=native"], ["cmake", "--build", BUILD]],
        "suite": [suite],
        "streams": [[*PYTEST, "python_tests/ops/test_gpu.py", *chosen]],
        "memcheck": [sanitized("memcheck")],
        **{f"racecheck-{name}": [sanitized("racecheck", "--family", name, *smaller)] for name in FAMILIES},
        "operators": [[*benchmarks, "benchmarks/gpu/test_operators.py"]],
        "models": [[*benchmarks, "benchmarks/gpu/test_models.py"]],
    }


def run_part(commands: list[Command], log: Path) -> bool:
    # Parallel test processes would otherwise each start a thread per core.
    threads = {"OMP_NUM_THREADS": "2"} if any(argument.startswith("-n") for argument in commands[0]) else {}
    with log.open("w") as file:
        options = {"cwd": ROOT, "env": os.environ | threads, "stdout": file, "stderr": subprocess.STDOUT}
        limit = ["timeout", "--verbose", "--kill-after=5", str(PART_LIMIT_SECONDS)]
        return all(subprocess.run([*limit, *command], **options).returncode == 0 for command in commands)


def main() -> int:
    names = list(parts("", ROOT, 1))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts",
        nargs="*",
        metavar="PART",
        help=f"any of {', '.join(names)}, or racecheck for every family; all by default",
    )
    parser.add_argument("--out", type=Path, default=Path("gpu-check"))
    parser.add_argument("--backends", default="cuda,triton", help="the backends to test")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 8), help="parallel test processes")
    arguments = parser.parse_args()
    racechecks = [name for name in names if name.startswith("racecheck-")]
    chosen = [name for part in arguments.parts for name in (racechecks if part == "racecheck" else [part])]
    if unknown := set(chosen) - set(names):
        parser.error(f"unknown part {', '.join(unknown)}; choose from {', '.join(names)}")
    out = arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)

    failures = 0
    for name in chosen or names:
        started, log = time.monotonic(), out / f"{name}.log"
        passed = run_part(parts(arguments.backends, out, arguments.workers)[name], log)
        print(
            f"{name}: {'passed' if passed else 'FAILED'} in {time.monotonic() - started:.0f} s, see {log}", flush=True
        )
        failures += not passed
        if name == "build" and not passed:
            break
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
