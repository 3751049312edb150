"""Install the committed project in every way that users do, and try it from outside the checkout each time.

Each case gets a fresh virtual environment. To save gigabytes, most borrow the packages of the Python that runs this
script, or of one that has torch 2.11 alone. For torch-2.13-cpu, pip must be able to find PyTorch's CPU wheels. The CUDA
toolkits come from conda-forge, through micromamba. The build's own variables, such as CUDAARCHS, are passed on.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
import tomllib
import venv
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parent.parent
OWN_ENVIRONMENT = Path(sys.prefix)
BORROWING = ("--no-build-isolation", "--no-deps")
COMPILERS = ("c++", "CC", "g++", "clang++", "aCC", "cl", "bcc", "xlC", "icpx", "icx", "nvcc")
DROPPED_VARIABLES = ("CXX", "CUDACXX", "PYTHONDONTWRITEBYTECODE", "PYTHONPATH")
NVCC_RELEASES = ("12.0", "12.4", "12.8", "13.0")
# Some releases of nvcc never finish on code that they cannot handle.
COMMAND_LIMIT_SECONDS = 30 * 60
# Between them, these use every dependency.
FLOOR_TESTS = ("cli", "data", "evaluation", "export", "models", "prediction", "training/test_folder_lock.py")
NATIVE_NMS = """
import fastdet, torch
from fastdet import ops
boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 3], [5, 5, 9, 9]])
with fastdet.use_backend("cpu"):
    assert ops.nms(boxes, torch.tensor([0.2, 0.3, 0.1]), 0.5).tolist() == [1, 2]
"""


class Case:
    """A clone and a virtual environment in a folder of their own."""

    def __init__(self, folder, lender=OWN_ENVIRONMENT, hidden=("nvcc",)):
        shutil.rmtree(folder, ignore_errors=True)
        self.folder, self.source, environment = folder, folder / "source", folder / "venv"
        subprocess.run(["git", "clone", "--quiet", ROOT, self.source], check=True)
        venv.create(environment, symlinks=True, with_pip=lender != OWN_ENVIRONMENT)
        self.packages, search = site_packages(environment), os.get_exec_path()
        if lender:
            (self.packages / "borrowed.pth").write_text(str(site_packages(lender)))
            search.insert(0, lender / "bin")
        (programs := folder / "programs").mkdir()
        found = {path.name: path for place in reversed(search) for path in Path(place).glob("*")}
        for name in found.keys() - {*hidden, "fastdet"}:
            (programs / name).symlink_to(found[name])
        inherited = {name: value for name, value in os.environ.items() if name not in DROPPED_VARIABLES}
        self.variables = inherited | {"PATH": f"{environment / 'bin'}{os.pathsep}{programs}", "PIP_COMPILE": "0"}

    def run(self, *command, fails=False, cwd=None):
        limit = ("timeout", "--verbose", str(COMMAND_LIMIT_SECONDS))
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        result = subprocess.run([*limit, *command], cwd=cwd or self.folder, env=self.variables, check=False, **output)
        expect((result.returncode != 0) == fails, f"{result.stdout}\n{command} exited with {result.returncode}")
        return result.stdout

    def install(self, *arguments, fails=False):
        return self.run("python", "-m", "pip", "install", *arguments, fails=fails)

    def installed(self):
        """Every package, as name==version."""
        return set(self.run("pip", "list", "--format=freeze").split())

    def follow_readme(self, comment):
        """Runs the README's install command that has this comment. Returns the packages that it added."""
        (command,) = re.findall(f"^pip install .*# {comment}", (self.source / "README.md").read_text(), re.MULTILINE)
        before, log = self.installed(), self.folder / "pip.log"
        output = self.run("env", f"PIP_LOG={log}", "sh", "-c", command, cwd=self.source)
        after = self.installed()
        expect(before <= after, f"{output}\nThe install replaced {before - after}")
        expect("Collecting torch>" not in log.read_text(), f"{output}\nThe build fetched a second torch")
        return {package.partition("==")[0] for package in after - before}

    def check(self, native=True):
        output = self.run("fastdet", "demo")
        warnings = output.count("slower reference backend")
        expect(warnings == (0 if native else 1), f"{output}\nThere were {warnings} warnings about the fallback")
        expect(any(self.folder.glob("runs/demo/*.[jp][pn]g")), "The demo saved no picture")

    def build_with_nvcc(self, release, *options):
        """Installs, and checks that this nvcc made a library that needs no CUDA libraries but torch's own."""
        self.variables["CUDACXX"] = str(cuda_toolkit(self.folder.parent, release) / "bin/nvcc")
        output = self.install("--verbose", *options, self.source)
        expect(f"CUDA compiler identification is NVIDIA {release}." in output, f"{output}\nnvcc {release} was not used")
        self.run("python", "-c", f"import fastdet.ops, torch; torch.ops.load_library({str(self.cuda_library)!r})")
        needed = self.run("readelf", "--dynamic", self.cuda_library)
        expect(not re.search(r"NEEDED.*\[lib(cu|nv)", needed), f"{needed}\nThe library is tied to one CUDA release")

    @property
    def cuda_library(self):
        return self.packages / "fastdet/libfastdet_cuda.so"


def expect(condition, message):
    if not condition:
        sys.exit(message)


def site_packages(environment):
    return Path(sysconfig.get_path("purelib", vars={"base": environment}))


@cache
def built_wheel(parent):
    """One wheel, with the CUDA kernels if there is an nvcc, for all the cases that need one."""
    case = Case(parent / "wheel-build", hidden=())
    case.run("python", "-m", "pip", "wheel", *BORROWING, case.source)
    return next(case.folder.glob("*.whl"))


@cache
def oldest_torch(parent):
    """An environment that has torch 2.11 and nothing else, not even NumPy."""
    environment = parent / "torch-alone"
    if not environment.exists():
        venv.create(environment, symlinks=True, with_pip=True)
    subprocess.run(
        [environment / "bin/python", "-Im", "pip", "install", "-q", "--no-compile", "torch==2.11.0"], check=True
    )
    return environment


def cuda_toolkit(parent, release):
    toolkit = parent / f"cuda-{release}"
    if not (toolkit / "bin/nvcc").exists():
        packages = (f"cuda-nvcc-impl={release}", f"cuda-version={release}")
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", toolkit, "--override-channels", "-c", "conda-forge", *packages],
            check=True,
        )
    return toolkit


def at_floor(requirement):
    """Turns `name>=4.11` into `name==4.11.0.*`, as some releases have a fourth number."""
    expect(">=" in requirement, f"{requirement} has no floor")
    name, floor = requirement.split(">=")
    return f"{name}=={floor}{'.0' * (2 - floor.count('.'))}.*"


def plain(folder):
    case = Case(folder, lender=None, hidden=())
    case.install(case.source)
    case.check()


def operators_only(folder):
    case = Case(folder, oldest_torch(folder.parent))
    added = case.follow_readme("only the operators")
    expect(added == {"fastdet"}, f"The install added {added}")
    case.run("python", "-c", NATIVE_NMS)


def keeps_packages(folder):
    """With the newest pip, an old torch that has no torchvision, and the OpenCV that Ultralytics installs."""
    case = Case(folder, oldest_torch(folder.parent))
    case.install("--upgrade", "pip", "opencv-python<5")
    added = case.follow_readme("everything")
    expect(not any("opencv" in name for name in added), f"The install added {added}")
    case.run("pip", "check")
    case.run("python", "-c", "import timm")
    case.check()


def other_opencv(folder):
    """Plain `pip install .` adds no OpenCV to one from another wheel, nor to one that pip does not know."""
    case = Case(folder, oldest_torch(folder.parent))
    case.install("opencv-contrib-python", "torch==2.11.0", "torchvision")

    def adds_opencv():
        return "opencv" in re.search("Would install.*", case.install("--dry-run", case.source))[0]

    expect(not adds_opencv(), "The contrib wheel would be overwritten")
    shutil.rmtree(next(case.packages.glob("opencv*.dist-info")))
    expect(not adds_opencv(), "An OpenCV that is no wheel would be overwritten")
    shutil.rmtree(case.packages / "cv2")
    expect(adds_opencv(), "OpenCV would be missing")


def floors(folder):
    """The oldest release of everything that a user needs, with the oldest nvcc."""
    case = Case(folder, oldest_torch(folder.parent))
    project = tomllib.loads((case.source / "pyproject.toml").read_text())
    extras = project["project"]["optional-dependencies"]
    requirements = [*project["build-system"]["requires"], *project["dependency-groups"]["runtime"], *extras["onnx"]]
    case.install(*map(at_floor, requirements), *extras["dev"])
    case.build_with_nvcc(NVCC_RELEASES[0], *BORROWING)
    case.run("pip", "check")
    case.check()
    shutil.rmtree(case.source / "fastdet")  # so that the tests import what was installed
    case.run("pytest", "-q", *FLOOR_TESTS, cwd=case.source / "python_tests")


def nvcc(folder, release):
    case = Case(folder)
    case.variables["FASTDET_BUILD"] = "cuda"
    case.build_with_nvcc(release, *BORROWING)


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
    expect(not case.cuda_library.exists(), "nvcc was not hidden")
    case.check()


def other_torch(folder, version, cpu_only=False):
    case = Case(folder, lender=None)
    case.install(f"torch=={version}.*", built_wheel(folder.parent))
    found = case.run("python", "-c", "import torch; print(torch.__version__, torch.version.cuda)").split()
    expect(found[0].startswith(version) and (found[1] == "None") == cpu_only, f"pip chose torch {found}")
    case.check()


def no_compiler(folder):
    case = Case(folder, hidden=COMPILERS)
    case.install(*BORROWING, case.source)
    case.check(native=False)


def reinstall(folder):
    case = Case(folder, hidden=COMPILERS)
    (module := case.source / "fastdet/outdated.py").touch()
    case.install(*BORROWING, case.source)
    module.unlink()
    case.install(*BORROWING, case.source)
    expect(not (case.packages / "fastdet/outdated.py").exists(), "A file from the earlier build was installed")


def compile_error(folder):
    case = Case(folder)
    for header in case.source.glob("csrc/**/*.h"):
        header.write_text("#error planted\n")
    expect("#error planted" in case.install(*BORROWING, case.source, fails=True), "The compiler's error was not shown")


CASES = {
    "no-compiler": no_compiler,
    "compile-error": compile_error,
    "reinstall": reinstall,
    "editable": editable,
    "sdist": sdist,
    "git-without-nvcc": git_without_nvcc,
    "wheel": wheel,
    "operators-only": operators_only,
    "keeps-packages": keeps_packages,
    "other-opencv": other_opencv,
    "floors": floors,
    **{f"nvcc-{release}": partial(nvcc, release=release) for release in NVCC_RELEASES},
    "torch-2.11": partial(other_torch, version="2.11"),
    "torch-2.13-cpu": partial(other_torch, version="2.13", cpu_only=True),
    "plain": plain,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="work here, and keep the downloads for the next run"
    )
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown case {', '.join(unknown)}")
    with nullcontext(options.keep) if options.keep else TemporaryDirectory() as parent:
        for name in options.cases or CASES:
            started, folder = time.monotonic(), Path(parent, name).resolve()
            CASES[name](folder)
            if not options.keep:
                shutil.rmtree(folder)
            print(f"{name}: passed in {time.monotonic() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main()
