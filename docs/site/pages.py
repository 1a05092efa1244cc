"""MkDocs hooks that add what only the site has, so that the pages stay plain Markdown."""

import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[2]
API_ROW = re.compile(r"^\| `([\w.]+)` \|", re.MULTILINE)
# The callback's other members are Lightning's hooks, and those of the config classes are for the package.
MEMBERS = {"QATCallback": "[quantized_model, report]", "QATLoop": "null"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the README, as the home page, and the changelog."""
    for source, page in (("README.md", "index.md"), ("CHANGELOG.md", "CHANGELOG.md")):
        text = (ROOT / source).read_text(encoding="utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    if page.file.src_uri != "api.md":
        return markdown
    return "".join(map(with_docstrings, re.split(r"^(?=## )", markdown, flags=re.MULTILINE)))


def with_docstrings(section: str) -> str:
    """Follow a section with the docstring of each name in its table, and link the names to them."""
    entries = (
        f"\n::: qat_plugin.{name}\n    options:\n      members: {MEMBERS.get(name, 'false')}\n\n"
        for name in API_ROW.findall(section)
    )
    return API_ROW.sub(r"| [`\1`][qat_plugin.\1] |", section) + "".join(entries)
