"""The site. Its source folder is the repository's root, so a link means the same there and here."""

from sphinx.application import Sphinx
from typer.main import get_command
from typer.testing import CliRunner

from fastdet import __version__
from fastdet.cli import app

project = "fastdet"
release = __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**"]
exclude_patterns = [".*", "build", "runs"]  # or they would be walked
myst_heading_anchors = 6
myst_enable_extensions = ["html_image"]

default_role = "py:obj"  # `name` in a docstring is a link if the reference has that name, and else code
autodoc_default_options = {"members": True, "undoc-members": True, "member-order": "bysource"}
autodoc_inherit_docstrings = False
napoleon_use_ivar = True
smartquotes_action = "D"  # dashes only: quoted values must stay as Python takes them
maximum_signature_line_length = 88
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False
html_copy_source = False


def append_command_help(_: Sphinx, page: str, source: list[str]) -> None:
    if page == "docs/api/cli":
        for name in get_command(app).commands:
            result = CliRunner().invoke(app, [name, "--help"], prog_name="fastdet", catch_exceptions=False)
            source[0] += f"\n## fastdet {name}\n\n```text\n{result.output}```\n"


def drop_field_numbers(_: Sphinx, kind: str, name: str, value: object, options: object, lines: list[str]) -> None:
    """Python gives each field of a named tuple a docstring that says nothing."""
    lines[:] = [line for line in lines if not line.startswith("Alias for field number")]


def setup(site: Sphinx) -> None:
    site.connect("source-read", append_command_help)
    site.connect("autodoc-process-docstring", drop_field_numbers)
