"""Drives CMakeLists.txt, the only description of the native build."""

import shutil
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()


class CMakeBuild(build_ext):
    def run(self) -> None:
        package = ROOT / "fastdet" if self.inplace or self.editable_mode else Path(self.build_lib, "fastdet")
        # A cache left by an earlier install points into a build environment that is gone.
        shutil.rmtree(self.build_temp, ignore_errors=True)
        options = [f"-DPython_EXECUTABLE={sys.executable}", f"-DFASTDET_PACKAGE={package.resolve()}"]
        self.spawn(["cmake", "-G", "Ninja", "-S", str(ROOT), "-B", self.build_temp, *options])
        self.spawn(["cmake", "--build", self.build_temp])


setup(ext_modules=[Extension("fastdet._native", sources=[], optional=True)], cmdclass={"build_ext": CMakeBuild})
