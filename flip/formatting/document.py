"""A document of plain text, rendered as Markdown or HTML. Nothing in its text can become markup."""

import html
import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    headings: tuple[str, ...]
    rows: list[tuple[object, ...]]


@dataclass(frozen=True)
class Section:
    title: str
    blocks: list[str | list[str] | Table]  # paragraphs, lists of points, tables


_STYLE = """
.flip-report { font: 16px/1.5 system-ui, sans-serif; max-width: 58rem; overflow-wrap: anywhere }
.flip-report h1 { font-size: 1.7rem } .flip-report h2 { font-size: 1.25rem; margin: 1.4rem 0 .3rem }
.flip-report table { border-collapse: collapse; margin: .6rem 0 }
.flip-report th, .flip-report td { border-bottom: 1px solid #8884; padding: .3rem 1.2rem .3rem 0; text-align: left;
  vertical-align: top }
.flip-report th { overflow-wrap: normal } .flip-report td:first-child { white-space: nowrap }
"""


def markdown_text(text: object) -> str:
    """One line that shows as typed, in GitHub's and Streamlit's Markdown too: no link, formula or colour."""
    escaped = re.sub(r"([\\`*_\[\]<>|&$~#]|^[-+=]|(?<=\d)[.)](?= ))", r"\\\1", " ".join(str(text).split()))
    # Bare addresses become links even when escaped, unless an invisible joiner breaks them up.
    return re.sub(r"(:(?=[/\w])|www(?=\.)|@)", "\\1\u2060", escaped, flags=re.IGNORECASE)


def to_markdown(title: str, sections: list[Section]) -> str:
    parts = [f"# {markdown_text(title)}"]
    for section in sections:
        parts.append(f"## {markdown_text(section.title)}")
        for block in section.blocks:
            if isinstance(block, Table):
                head, *body = (f"| {' | '.join(map(markdown_text, row))} |" for row in [block.headings, *block.rows])
                parts.append("\n".join([head, "|---" * len(block.headings) + "|", *body]))
            elif isinstance(block, list):
                parts.append("\n".join(f"- {markdown_text(point)}" for point in block))
            else:
                parts.append(markdown_text(block))
    return "\n\n".join(parts) + "\n"


def to_html_fragment(sections: list[Section], title: str = "") -> str:
    parts = [_tag("h1", title)] if title else []
    for section in sections:
        parts.append(_tag("h2", section.title))
        for block in section.blocks:
            if isinstance(block, Table):
                rows = [_tag("th", *block.headings), *(_tag("td", *row) for row in block.rows)]
                parts.append(f"<table><tr>{'</tr><tr>'.join(rows)}</tr></table>")
            elif isinstance(block, list):
                parts.append(f"<ul>{_tag('li', *block)}</ul>")
            else:
                parts.append(_tag("p", block))
    body = "\n".join(parts)
    return f'<div class="flip-report"><style>{_STYLE}</style>\n{body}\n</div>'


def to_html(title: str, sections: list[Section]) -> str:
    """A whole page that loads nothing else."""
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width">\n'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
        f'{_tag("title", title)}</head>\n<body style="max-width: 58rem; margin: 2rem auto; padding: 0 1rem">'
        f"{to_html_fragment(sections, title)}</body></html>\n"
    )


def _tag(name: str, *texts: object) -> str:
    return "".join(f"<{name}>{html.escape(str(text))}</{name}>" for text in texts)
