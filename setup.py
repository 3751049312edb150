"""Drives CMakeLists.txt, the only description of the native build, and fits the requirements to the environment."""

import json
import shutil
import subprocess
import sys
import tomllib
from importlib.machinery import PathFinder
from importlib.metadata import Distribution, distributions
from pathlib import Path

from packaging.requirements import Requirement
from setuptools import Extension, setup
from setuptools.command.build import build
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
# Each of these holds the module cv2, so installing one overwrites any other.
OPENCV_WHEELS = ("opencv-python-headless", "opencv-python", "opencv-contrib-python-headless", "opencv-contrib-python")

# pip hides the environment that it installs into through PYTHONPATH, which -E ignores.
TARGET_PATH = json.loads(
    subprocess.check_output([sys.executable, "-EPc", "import json, sys; print(json.dumps(sys.path))"])
)


def installed(name: str) -> Distribution | None:
    return next(iter(distributions(name=name, path=TARGET_PATH)), None)


def keep_installed_opencv(requirements: dict[str, Requirement]) -> None:
    """Asks for the OpenCV wheel that is already there, or for none if cv2 came from elsewhere."""
    if present := next(filter(installed, OPENCV_WHEELS), None):
        requirements["opencv-python-headless"].name = present
    elif (module := PathFinder.find_spec("cv2", TARGET_PATH)) and module.origin:  # a leftover folder has no origin
        del requirements["opencv-python-headless"]


def installed_torch_folder(requirement: Requirement) -> Path | None:
    torch = installed("torch")
    if not torch or not requirement.specifier.contains(torch.version, prereleases=True):
        return None
    folder = Path(str(torch.locate_file("torch")))
    return folder if (folder / "include").is_dir() else None


class CleanBuild(build):
    def run(self) -> None:
        # Modules and libraries left by an earlier install would go into the wheel.
        shutil.rmtree(Path(self.build_lib, "fastdet"), ignore_errors=True)
        super().run()


class CMakeBuild(build_ext):
    def run(self) -> None:
        package = ROOT / "fastdet" if self.inplace or self.editable_mode else Path(self.build_lib, "fastdet")
        # A cache left by an earlier install points into a build environment that is gone.
        shutil.rmtree(self.build_temp, ignore_errors=True)
        options = [f"-DPython_EXECUTABLE={sys.executable}", f"-DFASTDET_PACKAGE={package.resolve()}"]
        if torch_folder:
            options.append(f"-DTORCH_FOLDER={torch_folder}")
        self.spawn(["cmake", "-G", "Ninja", "-S", str(ROOT), "-B", self.build_temp, *options])
        self.spawn(["cmake", "--build", self.build_temp])


project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
runtime = {requirement.name: requirement for requirement in map(Requirement, project["dependency-groups"]["runtime"])}
keep_installed_opencv(runtime)
torch_folder = installed_torch_folder(runtime["torch"])

setup(
    install_requires=list(map(str, runtime.values())),
    # Building against the user's own torch spares a second one, of several gigabytes.
    setup_requires=[] if torch_folder else [str(runtime["torch"])],
    ext_modules=[Extension("fastdet._native", sources=[], optional=True)],
    cmdclass={"build": CleanBuild, "build_ext": CMakeBuild},
)
