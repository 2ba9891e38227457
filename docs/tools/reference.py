"""Fits the package to mkdocstrings: stubs list the public names, and docstrings are plain text."""

import re
import textwrap
from functools import cache

import griffe

ROW = re.compile(r"(\S+(?:,? \S+){0,3}) {2,}(\S.*)")
SECTION = re.compile(r"(Args|Attributes|Raises|Returns|Yields):")
ENTRY = re.compile(r"    ([\w*][\w*., ]*): (.*)")


class Reference(griffe.Extension):
    def on_package(self, *, pkg, **_):
        for module in (pkg, *pkg.modules.values()):
            if module.is_init_module and (stub := module.filepath.with_suffix(".pyi")).exists():
                names = re.findall(r"import (\w+) as \1$", stub.read_text(encoding="utf-8"), re.MULTILINE)
                module.exports = sorted(names, key=lambda name: (name[0].isupper(), name))

    def on_class(self, *, cls, **_):
        """Attributes with nothing to say share one line, where each would have a heading."""
        bare = dict.fromkeys(name for base in (cls, *cls.mro()) for name in bare_attributes(base))
        for name in (*bare, "__repr__", "__str__", "__post_init__"):
            cls.members.pop(name, None)
        if names := [f"`{name}`" for name in bare if not name.startswith("_")]:
            cls.docstring = cls.docstring or griffe.Docstring("", parent=cls)
            cls.docstring.value += f"\n\nAttributes: {', '.join(names)}."

    def on_object(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = "\n\n".join(map(as_markdown, obj.docstring.value.split("\n\n")))


@cache  # on_class removes them, and subclasses ask later
def bare_attributes(cls):
    return [name for name, each in cls.members.items() if each.is_attribute and not each.docstring]


def as_markdown(paragraph):
    """Lines of "name  meaning", and Google-style sections, become tables. An indented paragraph stays as it is."""
    lines = paragraph.splitlines()
    if paragraph.startswith(" "):
        return f"```text\n{textwrap.dedent(paragraph)}\n```"
    if lines and (section := SECTION.fullmatch(lines[0])):
        if section[1] in ("Returns", "Yields") or not ENTRY.match(lines[1]):
            return f"**{lines[0]}** {escaped(' '.join(line.strip() for line in lines[1:]))}"
        return table(section[1], lines[1:], ENTRY)
    return table("Name", lines, ROW) if lines and ROW.match(lines[0]) else escaped(paragraph)


def table(title, lines, pattern):
    rows = []
    for line in lines:
        if row := pattern.match(line):
            rows.append(list(row.groups()))
        else:
            rows[-1][1] += " " + line.strip()
    body = (f"| `{name}` | {escaped(meaning)} |" for name, meaning in rows)
    return "\n".join([f"| {title} | Meaning |", "|---|---|", *body])


def escaped(text):
    """Outside backticks, <image>, globs and shapes are text, not HTML, emphasis or links."""
    return re.sub(r"(`[^`]*`)|[<*\[|]", lambda found: found[1] or f"&#{ord(found[0])};", text)
