"""MkDocs hooks for the pages that come from elsewhere: the README, changelog, notebooks and the commands' help."""

import logging
import re
from pathlib import Path

import typer
from mkdocs.structure.files import File

from vlm_lens.cli import app

DOCS = Path(__file__).parents[1]


def on_config(config):
    section = next(item for item in config.nav if "Notebooks" in item)
    section["Notebooks"] = [f"notebooks/{path.name}" for path in sorted(DOCS.glob("notebooks/*.ipynb"))]
    if not section["Notebooks"]:
        config.nav.remove(section)


def on_files(files, config):
    for source, page in {"README.md": "index.md", "CHANGELOG.md": "CHANGELOG.md"}.items():
        text = (DOCS.parent / source).read_text(encoding="utf-8")
        files.append(File.generated(config, page, content=text.replace("](docs/", "](")))


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri != "api/commands.md":
        return markdown
    sections = []
    for name, command in typer.main.get_command(app).commands.items():
        context = typer.Context(command, info_name=f"vlm-lens {name}", terminal_width=88)
        sections.append(f"## {name}\n\n```text\n{command.get_help(context)}\n```\n")
    return markdown.replace("<!-- commands -->", "\n".join(sections))


def on_page_content(html, page, **_):
    """MkDocs neither checks nor rewrites the links in a notebook."""

    def built(link):
        if not Path(page.file.abs_src_path).parent.joinpath(link[1] + link[2]).exists():
            logging.getLogger("mkdocs.hooks").warning(f"{page.file.src_uri} links to a missing {link[0]}")
        return f'href="{link[1]}.html'

    is_notebook = page.file.src_uri.endswith(".ipynb")
    return re.sub(r'href="([^":#]+)(\.md|\.ipynb)(?=[#"])', built, html) if is_notebook else html
