"""Draws the first table of docs/performance.md as docs/headline.svg."""

import re
from pathlib import Path

from tools.chart import INK, text

DOCS = Path(__file__).resolve().parents[1] / "docs"
_WIDTH, _LEFT, _LONGEST_BAR, _TOP, _BAR, _GAP = 880, 340, 330, 64, 14, 12
_COLOURS = "#0b5cad", "#a85a14", "#6fb1ec", "#e8b583"


def rows(page):
    """Each row's work, and for each contender that has a figure its name, median and colour."""
    head, _, *body = (
        [cell.strip() for cell in line.strip("|").split("|")]
        for line in re.search(r"(^\|.*\n)+", page, re.M)[0].splitlines()
    )
    for work, *cells in body:
        columns = zip(head[1:], cells, _COLOURS, strict=True)
        yield work, [(name, float(cell.split()[0]), colour) for name, cell, colour in columns if cell]


def chart(page):
    """Each engine has a scale of its own."""
    table, parts, top = list(rows(page)), [], _TOP
    for work, bars in table:
        engine = work.partition(":")[0]
        longest = max(ms for other, each in table if other.startswith(engine) for _, ms, _ in each)
        parts.append(text(16, top + 25, work, 13, INK))
        for name, ms, colour in bars:
            length = _LONGEST_BAR * ms / longest
            parts.append(f'<path d="M{_LEFT} {top}h{length:.1f}v{_BAR - 2}H{_LEFT}z" fill="{colour}"/>')
            parts.append(text(_LEFT + length + 6, top + 10, f"{ms:g} ms, {name}", 11))
            top += _BAR
        top += _GAP
    title = "pdfsm and each engine's own transfer layer, on one H200"
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {top}" width="{_WIDTH}" '
            'role="img" font-family="Helvetica, Arial, sans-serif">',
            f'<title>{title}</title><rect width="{_WIDTH}" height="{top}" fill="#fff"/>',
            text(16, 26, title, 16, INK, 'font-weight="bold"'),
            text(16, 45, "Shorter is better. Each engine has a scale of its own.", 12),
            *parts,
            "</svg>\n",
        ]
    )


if __name__ == "__main__":
    (DOCS / "headline.svg").write_text(chart((DOCS / "performance.md").read_text()))
