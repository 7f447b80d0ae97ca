"""Install the chains where Gadgetron looks, and the gadget's start-up hook. The metadata is in pyproject.toml."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithHook(build_py):
    """Python runs a .pth file only from the top of site-packages, where no option of setuptools can put one."""

    def run(self) -> None:
        super().run()
        self.mkpath(self.build_lib)
        self.copy_file("zsdugp_gadget.pth", self.build_lib)


setup(
    data_files=[("share/gadgetron/config", sorted(map(str, Path("config_xml").glob("*.xml"))))],
    cmdclass={"build_py": BuildWithHook},
)
