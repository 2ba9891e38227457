"""MkDocs hooks for the pages that come from elsewhere: the README, the notebooks and the commands' help."""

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
    readme = (DOCS.parent / "README.md").read_text(encoding="utf-8")
    files.append(File.generated(config, "index.md", content=readme.replace("](docs/", "](")))


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri != "api/commands.md":
        return markdown
    sections = []
    for name, command in typer.main.get_command(app).commands.items():
        context = typer.Context(command, info_name=f"vlm-lens {name}", terminal_width=100)
        sections.append(f"## {name}\n\n```text\n{command.get_help(context)}\n```\n")
    return markdown.replace("<!-- commands -->", "\n".join(sections))
