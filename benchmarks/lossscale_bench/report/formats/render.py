"""Pages and tables as terminal text, Markdown, HTML and CSV. In each, users' text stays text."""

import base64
import io
import itertools
import re
from pathlib import Path
from typing import Any

import rich.box
import rich.console
import rich.table
from rich.text import Text

from lossscale_bench import files
from lossscale_bench.report.page import Code, Page, Picture, Section, Table

_FILE_WIDTH = 260  # Of output that goes to a file.
_STYLES = {"regression": "bold red", "failed": "bold red", "improvement": "green", "inconclusive": "yellow"}


def escape_unprintable(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def _indent_code(code: Code) -> str:
    return "\n".join(f"    {escape_unprintable(line)}".rstrip() for line in code.lines.split("\n"))


def _build_rich_table(table: Table) -> rich.table.Table:
    rich_table = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for header in table.headers:
        rich_table.add_column(Text(escape_unprintable(header)), overflow="fold")
    for row in itertools.chain(*table.groups()):
        rich_table.add_row(*(Text(escape_unprintable(cell), _STYLES.get(cell, "")) for cell in row))
    return rich_table


def render_text_table(table: Table) -> str:
    """Returns `table` as `print_page` prints it to a file."""
    text = io.StringIO()
    rich.console.Console(file=text, width=_FILE_WIDTH, color_system=None).print(_build_rich_table(table))
    return "\n".join(
        line.rstrip() for line in [escape_unprintable(table.caption), *text.getvalue().splitlines()] if line
    )


def print_page(page: Page, sections: list[Section] | None = None) -> None:
    """Prints the page's heading, warnings and `sections`, by default all that are not folded."""
    console = rich.console.Console(highlight=False)
    if not console.is_terminal:
        console.width = _FILE_WIDTH
    console.print(Text(page.title, "bold"))
    console.print(Text(escape_unprintable(page.subtitle)))
    for section in [each for each in page.sections if not each.folded] if sections is None else sections:
        console.print(Text(f"\n{escape_unprintable(section.title)}", "bold"))
        for part in section.parts:
            if isinstance(part, str):
                console.print(Text(escape_unprintable(part)), soft_wrap=not console.is_terminal)
            elif isinstance(part, Code):
                console.print(Text(f"\n{_indent_code(part)}\n"), soft_wrap=True)
            elif isinstance(part, Table):
                if part.caption:
                    console.print(Text(f"\n{escape_unprintable(part.caption)}"))
                console.print(_build_rich_table(part))
    if sections is None and (folded := [f'"{each.title}"' for each in page.sections if each.folded]):
        console.print(Text(f"\n--out and --format=markdown also have {' and '.join(folded)}."))
    for warning in page.warnings:
        console.print(Text(f"\nNote: {escape_unprintable(warning)}", "yellow"))


def escape_markdown(text: str) -> str:
    # Character references mean the same in every Markdown dialect, and backslashes do not.
    special = r"[\\`*\[\]<>|&~#@$!]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])|:(?=\S)|(?<=www)\.|^[-+](?= )"
    return re.sub(special, lambda match: f"&#{ord(match[0])};", escape_unprintable(text))


def render_markdown_table(table: Table, escape: bool = True) -> str:
    """Without `escape`, the cells are Markdown already."""

    def escape_cell(text: str) -> str:
        return text if not escape or re.fullmatch(r"[-+\d.,% ]+\[[-+\d., ]+\]", text) else escape_markdown(text)

    lines = [
        map(escape_cell, table.headers),
        ["---"] * len(table.headers),
        *(map(escape_cell, row) for row in table.rows),
    ]
    caption = f"{escape_markdown(table.caption)}\n\n" if table.caption else ""
    return caption + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _render_markdown_part(part: str | Table | Code) -> str:
    if isinstance(part, Table):
        return render_markdown_table(part)
    return _indent_code(part) if isinstance(part, Code) else escape_markdown(part)


def render_markdown(page: Page) -> str:
    blocks = [
        f"## {escape_markdown(page.title)}",
        escape_markdown(page.subtitle),
        *(f"> {escape_markdown(w)}" for w in page.warnings),
    ]
    for section in page.sections:
        title = escape_markdown(section.title)
        blocks.append(f"<details><summary>{title}</summary>" if section.folded else f"### {title}")
        blocks += [_render_markdown_part(part) for part in section.parts if not isinstance(part, Picture)]
        if section.folded:
            blocks.append("</details>")
    return "\n\n".join(blocks) + "\n"


def write_html(page: Page, output_directory: Path) -> Path:
    """Writes `report.html`, which needs no other file, and its pictures beside it."""
    import jinja2

    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["base64"] = lambda data: base64.b64encode(data).decode()
    for part in (part for section in page.sections for part in section.parts):
        if isinstance(part, Picture):
            files.write_bytes(output_directory / part.file_name, part.png)
    path = output_directory / "report.html"
    files.write_text(path, templates.get_template("page.html").render(page=page))
    return path


def write_csv(frame: Any, path: Path) -> None:
    """Writes `frame`. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def escape_formula(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value

    text = {name: frame[name].map(escape_formula) for name in frame.select_dtypes(exclude="number")}
    content = frame.assign(**text).to_csv(index=False, float_format="%.6g", lineterminator="\n")
    files.write_text(path, content)
