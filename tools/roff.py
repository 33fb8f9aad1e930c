"""Plain text and Markdown as the roff of a man page."""

import re
from collections.abc import Iterable

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

# Left alone, these would be typeset, and a command copied from the page would not run.
_LITERALS = {"\\": r"\e", "-": r"\-", "'": r"\(aq", '"': r"\(dq", "`": r"\(ga", "^": r"\(ha", "~": r"\(ti"}


def escape(text: str) -> str:
    spelled = "".join(
        _LITERALS.get(each, each) if each.isascii() else rf"\[u{ord(each):04X}]" for each in text
    )
    return re.sub(r"^\.", r"\\&.", spelled, flags=re.MULTILINE)


def bold(text: str) -> str:
    return rf"\fB{escape(text)}\fR"


def page(name: str, section: int, summary: str, body: Iterable[str]) -> str:
    """A whole page. It has no date or version, so it changes only when its words do."""
    head = [f'.TH {escape(name.upper())} {section} "" rtdw "rtdw manual"', ".nh", ".ad l", ".SH NAME"]
    return "\n".join([*head, rf"{escape(name)} \- {escape(summary)}", *body]) + "\n"


def section(title: str, body: list[str]) -> list[str]:
    return [f".SH {escape(title.upper())}", *body] if body else []


def paragraph(text: str) -> list[str]:
    return [".PP", escape(" ".join(text.split()))]


def verbatim(text: str) -> list[str]:
    return [".PP", ".EX", escape(text), ".EE"]


def definitions(entries: Iterable[tuple[str, str]]) -> list[str]:
    return [line for term, text in entries for line in (".TP", bold(term), escape(" ".join(text.split())))]


def from_markdown(text: str) -> list[str]:
    blocks = SyntaxTreeNode(MarkdownIt().enable("table").parse(text))
    return [line for block in blocks.children for line in _block(block)]


def _block(node: SyntaxTreeNode) -> list[str]:
    match node.type:
        case "heading":
            title = node.children[0].content.replace("`", "")
            return [f".SH {escape(title.upper())}" if node.tag == "h2" else f".SS {escape(title)}"]
        case "paragraph":
            return [".PP", _inline(node)]
        case "fence":
            return verbatim(node.content.rstrip("\n"))
        case "bullet_list":
            return [line for item in node.children for line in (r".IP \(bu 2", _inline(item))]
        case "table":
            return _table(node)
    raise ValueError(f"man pages have no way to show a Markdown {node.type}")


def _table(node: SyntaxTreeNode) -> list[str]:
    """A list of terms, which fits any terminal. Past two columns, each cell is named by its heading."""
    (_, *headings), *rows = (
        [_inline(cell) for cell in row.children] for part in node.children for row in part.children
    )
    lines = []
    for term, *cells in rows:
        named = [
            f"{heading.capitalize()}: {cell}" for heading, cell in zip(headings, cells, strict=True) if cell
        ]
        lines += [".TP", term, "\n.br\n".join(named) if len(cells) > 1 else cells[0]]
    return lines


def _inline(node: SyntaxTreeNode) -> str:
    if node.type == "code_inline":
        return bold(node.content)
    if node.type == "softbreak":
        return "\n"
    text = "".join(map(_inline, node.children)) if node.children else escape(node.content)
    return {"strong": rf"\fB{text}\fR", "em": rf"\fI{text}\fR"}.get(node.type, text)
