"""Check the CPU kernels with other compilers, for other processors, and under sanitizers.

Each part builds csrc/core/check and runs every family's random problems, and all must print the same digest. The
`suite` part instead runs the operators' Python tests on a sanitized build, which also covers the bindings.
On Debian the parts need: g++ clang g++-aarch64-linux-gnu qemu-user.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
SANITIZED = "-O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"


class Part(NamedTuple):
    compiler: str
    flags: str = "-O3"
    emulator: tuple[str, ...] = ()


PARTS = {
    "gcc": Part("g++"),
    "clang": Part("clang++"),
    "aarch64": Part("aarch64-linux-gnu-g++", emulator=("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")),
    # A processor from before AVX, on which any wider instruction in the baseline's path is fatal.
    "old-x86": Part("g++", emulator=("qemu-x86_64", "-cpu", "core2duo")),
    "address": Part("g++", SANITIZED),
    "thread": Part("g++", "-O1 -g1 -fsanitize=thread"),
}


def run(*command, **options):
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False, **options)
    if result.returncode:
        sys.exit(f"{result.stdout}\nFailed: {' '.join(map(str, command))}")
    return result.stdout.strip()


def build(part, target):
    """Returns the build folder, which parts with the same compiler and flags share."""
    name = next(name for name, other in PARTS.items() if other[:2] == part[:2])
    folder = ROOT / "build" / f"check-{name}"
    settings = {
        "CMAKE_CXX_COMPILER": part.compiler,
        "CMAKE_CXX_FLAGS_RELEASE": part.flags,
        "Python_EXECUTABLE": sys.executable,
        "FASTDET_BACKENDS": "cpu",
        "FASTDET_WERROR": "ON",
        "FASTDET_PACKAGE": folder / "fastdet",
    }
    run("cmake", "-G", "Ninja", "-S", ROOT, "-B", folder, *(f"-D{key}={value}" for key, value in settings.items()))
    run("cmake", "--build", folder, "--target", target)
    return folder


def run_suite():
    folder = build(PARTS["address"], "all")
    for package in ("fastdet", "python_tests"):
        shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("*.so"), dirs_exist_ok=True)
    # The sanitizer must be loaded first, and must find the C++ library to intercept its exceptions.
    preload = " ".join(run("g++", f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so"))
    environment = os.environ | {"LD_PRELOAD": preload, "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1"}
    tests = ("python_tests/ops", "-k", "cpu and not test_tracing and not symbol")
    return run(sys.executable, "-m", "pytest", "-q", "--capture=sys", *tests, cwd=folder, env=environment).splitlines()[
        -1
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    choices = [*PARTS, "suite"]
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(choices)}; all by default")
    parser.add_argument("--trials", type=int, default=200, help="each calls every kernel")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(choices):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    digests = set()
    for name in options.parts or choices:
        if name == "suite":
            print(f"suite: {run_suite()}", flush=True)
            continue
        part = PARTS[name]
        if missing := [tool for tool in (part.compiler, *part.emulator[:1]) if not shutil.which(tool)]:
            sys.exit(f"The {name} part needs {' and '.join(missing)}.")
        digest = run(*part.emulator, build(part, "fastdet_check") / "csrc/core/cpu/fastdet_check", str(options.trials))
        print(f"{name}: {options.trials} trials, digest {digest}", flush=True)
        digests.add(digest)
    if len(digests) > 1:
        sys.exit("The parts disagree.")


if __name__ == "__main__":
    main()
