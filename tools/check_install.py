"""Install the committed project in every way that users do, and run `fastdet demo` from outside the checkout each time.

Each case gets a fresh virtual environment. `plain` fills it from nothing; the others borrow the dependencies of the
Python that runs this script, to save gigabytes. For torch-2.13-cpu, pip must be able to find PyTorch's CPU wheels.
"""

import argparse
import os
import subprocess
import sys
import sysconfig
import time
import venv
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parent.parent
BORROWING = ("--no-build-isolation", "--no-deps")
COMPILERS = ("c++", "CC", "g++", "clang++", "aCC", "cl", "bcc", "xlC", "icpx", "icx", "nvcc")


class Case:
    """A clone and a virtual environment in a folder of their own."""

    def __init__(self, folder, borrow=True, hidden=("nvcc",)):
        self.folder, self.source, environment = folder, folder / "source", folder / "venv"
        subprocess.run(["git", "clone", "--quiet", ROOT, self.source], check=True)
        venv.create(environment, with_pip=not borrow)
        search = os.get_exec_path()
        if borrow:
            (next(environment.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
            search.insert(0, sysconfig.get_path("scripts"))
        (programs := folder / "programs").mkdir()
        found = {path.name: path for place in reversed(search) for path in Path(place).glob("*")}
        for name in found.keys() - {*hidden, "fastdet"}:
            (programs / name).symlink_to(found[name])
        inherited = {name: value for name, value in os.environ.items() if name not in ("CXX", "CUDACXX", "PYTHONPATH")}
        self.variables = inherited | {"PATH": f"{environment / 'bin'}{os.pathsep}{programs}"}

    def run(self, *command, fails=False):
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        result = subprocess.run(command, cwd=self.folder, env=self.variables, check=False, **output)
        expect((result.returncode != 0) == fails, f"{result.stdout}\n{command} exited with {result.returncode}")
        return result.stdout

    def install(self, *arguments, fails=False):
        return self.run("python", "-m", "pip", "install", *arguments, fails=fails)

    def check(self, native=True):
        output = self.run("fastdet", "demo")
        warnings = output.count("slower reference backend")
        expect(warnings == (0 if native else 1), f"{output}\nThere were {warnings} warnings about the fallback")
        expect(any(self.folder.glob("runs/demo/*.[jp][pn]g")), "The demo saved no picture")

    def has_cuda_kernels(self):
        return any(self.folder.glob("venv/lib/*/site-packages/fastdet/libfastdet_cuda.so"))


def expect(condition, message):
    if not condition:
        sys.exit(message)


@cache
def built_wheel(parent):
    """One wheel, with the CUDA kernels if there is an nvcc, for all the cases that need one."""
    case = Case(parent / "wheel-build", hidden=())
    case.run("python", "-m", "pip", "wheel", *BORROWING, case.source)
    return next(case.folder.glob("*.whl"))


def plain(folder):
    case = Case(folder, borrow=False, hidden=())
    case.install(case.source)
    case.check()


def editable(folder):
    case = Case(folder)
    case.install(*BORROWING, "--editable", case.source)
    case.check()


def wheel(folder):
    case = Case(folder)
    case.install("--no-deps", built_wheel(folder.parent))
    case.check()


def sdist(folder):
    case = Case(folder)
    case.run("python", "-m", "build", "--sdist", "--no-isolation", "--outdir", folder, case.source)
    case.install(*BORROWING, next(folder.glob("*.tar.gz")))
    case.check()


def git_without_nvcc(folder):
    case = Case(folder)
    case.install(*BORROWING, f"git+{case.source.as_uri()}")
    expect(not case.has_cuda_kernels(), "nvcc was not hidden")
    case.check()


def other_torch(folder, version, cpu_only=False):
    case = Case(folder, borrow=False)
    case.install("--no-compile", f"torch=={version}.*", built_wheel(folder.parent))
    found = case.run("python", "-c", "import torch; print(torch.__version__, torch.version.cuda)").split()
    expect(found[0].startswith(version) and (found[1] == "None") == cpu_only, f"pip chose torch {found}")
    case.check()


def no_compiler(folder):
    case = Case(folder, hidden=COMPILERS)
    case.install(*BORROWING, case.source)
    case.check(native=False)


def compile_error(folder):
    case = Case(folder)
    (case.source / "csrc/box_math.h").write_text("#error planted\n")
    expect("#error planted" in case.install(*BORROWING, case.source, fails=True), "The compiler's error was not shown")


CASES = {
    "no-compiler": no_compiler,
    "compile-error": compile_error,
    "editable": editable,
    "sdist": sdist,
    "git-without-nvcc": git_without_nvcc,
    "wheel": wheel,
    "torch-2.11": lambda folder: other_torch(folder, "2.11"),
    "torch-2.13-cpu": lambda folder: other_torch(folder, "2.13", cpu_only=True),
    "plain": plain,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; all by default")
    names = parser.parse_args().cases or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"unknown case {', '.join(unknown)}")
    with TemporaryDirectory() as parent:
        for name in names:
            started = time.monotonic()
            with TemporaryDirectory(dir=parent) as folder:
                CASES[name](Path(folder))
            print(f"{name}: passed in {time.monotonic() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main()
