"""Plain text, rendered as Markdown or HTML. Nothing in its text can become markup or steer a terminal."""

import html
import re
from dataclasses import dataclass

from flip.formatting import escaped


@dataclass(frozen=True)
class Table:
    headings: tuple[str, ...]
    rows: list[tuple[object, ...]]


@dataclass(frozen=True)
class Alert:
    """A paragraph that the reader must not miss."""

    text: str


@dataclass(frozen=True)
class Form:
    """Blank lines to fill in by hand."""

    fields: tuple[str, ...]


Block = str | list[str] | Table | Alert | Form  # a string is a paragraph, and a list holds points


@dataclass(frozen=True)
class Section:
    title: str
    blocks: list[Block]
    ends_page: bool = False  # in print


_STYLE = """
.flip-report { font: 15px/1.45 system-ui, sans-serif; max-width: 58rem; overflow-wrap: anywhere }
.flip-report h1 { font-size: 1.6em; margin: 0 } .flip-report h2 { font-size: 1.2em; margin: 1em 0 .3em; padding: 0 }
.flip-report p, .flip-report ul { margin: .4em 0 } .flip-report table { border-collapse: collapse; margin: .5em 0 }
.flip-report th, .flip-report td { border-bottom: 1px solid #8884; padding: .25em 1.2em .25em 0; text-align: left;
  vertical-align: top }
.flip-report th { overflow-wrap: normal } .flip-report td:first-child { min-width: 13em; font-weight: 600 }
.flip-report .alert { border: 1px solid #c2410c; border-left-width: 6px; padding: .4em .8em; font-weight: 600 }
.flip-report .form { display: flex; gap: 1.5em; margin-top: 2.6em }
.flip-report .form span { flex: 1; border-top: 1px solid }
@page { margin: 16mm; @bottom-right { content: counter(page) " / " counter(pages); font: 8pt system-ui, sans-serif } }
@media print {
  .flip-report { font-size: 9.5pt; max-width: none } .flip-report .ends-page { break-after: page }
  .flip-report h2 { break-after: avoid } .flip-report :is(tr, li, p, .form) { break-inside: avoid }
}
"""
_PAGE_STYLE = "@media screen { body { max-width: 58rem; margin: 1.5rem auto; padding: 0 1rem } }"


def markdown_text(text: object) -> str:
    """One line that shows as typed, in GitHub's and Streamlit's Markdown too: no link, formula or colour."""
    line = re.sub(r"([\\`*_\[\]<>|&$~#]|^[-+=]|(?<=\d)[.)](?= ))", r"\\\1", escaped(" ".join(str(text).split())))
    # Bare addresses become links even when escaped, unless an invisible joiner breaks them up.
    return re.sub(r"(:(?=[/\w])|www(?=\.)|@)", "\\1\u2060", line, flags=re.IGNORECASE)


def to_markdown(title: str, sections: list[Section]) -> str:
    parts = [f"# {markdown_text(title)}"]
    for section in sections:
        parts += [f"## {markdown_text(section.title)}", *map(_markdown_block, section.blocks)]
    return "\n\n".join(parts) + "\n"


def _markdown_block(block: Block) -> str:
    match block:
        case Table(headings, rows):
            head, *body = (f"| {' | '.join(map(markdown_text, row))} |" for row in [headings, *rows])
            return "\n".join([head, "|---" * len(headings) + "|", *body])
        case Alert(text):
            return f"> {markdown_text(text)}"
        case Form(fields):
            return "\n\n".join(markdown_text(f"{field}: {'.' * 40}") for field in fields)
        case list():
            return "\n".join(f"- {markdown_text(point)}" for point in block)
    return markdown_text(block)


def to_html_fragment(sections: list[Section], title: str = "") -> str:
    parts = [_tag("h1", title)] if title else []
    for section in sections:
        start = '<section class="ends-page">' if section.ends_page else "<section>"
        parts += [start, _tag("h2", section.title), *map(_html_block, section.blocks), "</section>"]
    body = "\n".join(parts)
    return f'<div class="flip-report"><style>{_STYLE}</style>\n{body}\n</div>'


def _html_block(block: Block) -> str:
    match block:
        case Table(headings, rows):
            body = "".join(f"<tr>{_tag('td', *row)}</tr>" for row in rows)
            return f"<table><thead><tr>{_tag('th', *headings)}</tr></thead><tbody>{body}</tbody></table>"
        case Alert(text):
            return f'<div class="alert">{_tag("p", text)}</div>'
        case Form(fields):
            return f'<div class="form">{_tag("span", *fields)}</div>'
        case list():
            return f"<ul>{_tag('li', *block)}</ul>"
    return _tag("p", block)


def to_html(title: str, sections: list[Section]) -> str:
    """A whole page that loads nothing else."""
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width">\n'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
        f"{_tag('title', title)}<style>{_PAGE_STYLE}</style></head>\n<body>"
        f"{to_html_fragment(sections, title)}</body></html>\n"
    )


def _tag(name: str, *texts: object) -> str:
    return "".join(f"<{name}>{html.escape(escaped(str(text)))}</{name}>" for text in texts)
