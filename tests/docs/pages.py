"""The code blocks and links of the README and the docs."""

import re
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SKIP_MARKER = re.compile(r"<!-- (?:line (\d+) )?not run: \S.* -->\s*", re.DOTALL)


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page.relative_to(ROOT)}:{self.line}"


def _parse_tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def iter_examples(page):
    """Yield the code blocks of `page`, except what a preceding `<!-- [line N ]not run: REASON -->` excludes."""
    for previous_token, token in pairwise(_parse_tokens(page)):
        if token.type not in ("fence", "code_block") or token.info == "text":
            continue
        lines = token.content.splitlines(keepends=True)
        if skip_marker := previous_token.type == "html_block" and SKIP_MARKER.fullmatch(previous_token.content):
            if not skip_marker[1]:
                continue
            lines[int(skip_marker[1]) - 1] = "\n"
        yield Block(page, token.map[0] + 1, token.info, "".join(lines))


def get_links(page):
    inline_tokens = (child for token in _parse_tokens(page) for child in token.children or ())
    return [target for child in inline_tokens if (target := child.attrs.get("href") or child.attrs.get("src"))]


def get_anchors(page):
    """Return the anchors of the headings of `page`, as GitHub generates them."""
    headings = (text.content for opening, text in pairwise(_parse_tokens(page)) if opening.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
