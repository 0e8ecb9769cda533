"""Draws `specs/` into `docs/diagrams/`. Needs Graphviz, except with --check, which only lists stale files.

Graphviz releases lay a graph out differently, so an SVG counts as current if it has its source's digest.
"""

from __future__ import annotations

import argparse
import hashlib
import html
import itertools
import re
import subprocess
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from pdfsm._lifecycles import read_folder
from pdfsm.fsm.spec import Spec, SpecError, Transition

ROOT = Path(__file__).resolve().parent.parent
FONT = "Helvetica,Arial,sans-serif"
PAPER, INK, FAINT, EVENT, CLOCK = "#ffffff", "#1f2328", "#59636e", "#8250df", "#9a6700"
# The line and the fill of each kind of state.
WAITING, TROUBLE = ("#0969da", "#eef7ff"), ("#bc4c00", "#fff4ea")
SUCCESS, FAILED, ENDED = ("#1a7f37", "#e6fbeb"), ("#cf222e", "#ffefed"), (FAINT, "#f3f5f7")
DARK = {
    PAPER: "#0d1117", INK: "#f0f6fc", FAINT: "#9fa8b2", EVENT: "#c297ff", CLOCK: "#e3b341",
    WAITING[0]: "#4493f8", TROUBLE[0]: "#f0883e", SUCCESS[0]: "#3fb950", FAILED[0]: "#f85149",
    WAITING[1]: "#11233b", TROUBLE[1]: "#2f1c10", SUCCESS[1]: "#10281a", FAILED[1]: "#321517",
    ENDED[1]: "#1c222b",
}  # fmt: skip
# The picture brings its own paper, so it stays readable on a page whose theme differs from the system's.
STYLE = "<style>@media (prefers-color-scheme: dark) {{{}}}</style>".format(
    "".join(
        f'[{part}="{light}"]{{{part}:{dark}}}' for light, dark in DARK.items() for part in ("fill", "stroke")
    )
)
LEAD_WIDTH = 90
TROUBLED = {
    "Draining", "Doubtful", "Fencing", "Unfenced", "Broken", "SlotInDoubt", "PagesInDoubt",
    "Ended", "Withdrawn", "HostTold", "ReceiverTold", "Untold", "Superseded", "Abandoned", "Retired",
    "GivenUp",
}  # fmt: skip
RULES = {"all": "all ranks", "any": "any rank", "absent": "a rank is absent"}


# What all formats say.


def colours(spec: Spec, state: str) -> tuple[str, str]:
    if spec.states[state].final:
        return {"Success": SUCCESS, "Failed": FAILED}.get(state, ENDED)
    return TROUBLE if state in TROUBLED else WAITING


def origins(spec: Spec, sources: tuple[str, ...]) -> list[str]:
    """The sources, with a set's name in place of its members."""
    for name, members in sorted(spec.sets.items(), key=lambda item: -len(item[1])):
        if len(members) > 1 and set(members) <= set(sources):
            return [name, *(state for state in sources if state not in members)]
    return list(sources)


def is_large(spec: Spec) -> bool:
    """If so, it is drawn without frames, and with a final state beside each state that leads to it."""
    return len(spec.states) > 8 or sum(len(each) > 1 for each in spec.sets.values()) > 1


def edges(spec: Spec) -> dict[tuple[str, str], list[Transition]]:
    found = defaultdict(list)
    for each in spec.transitions:
        sources = each.sources if is_large(spec) else origins(spec, each.sources)
        for origin in sources if each.to else ():
            found[origin, each.to].append(each)
    return found


def trigger(spec: Spec, name: str) -> str:
    signal = spec.signals[name]
    if signal.when:
        return f"{RULES[signal.agree] + ':' if signal.agree else 'when'} {signal.when}"
    if signal.after:
        return f"after {signal.after}" + (f" while {signal.while_}" if signal.while_ else "")
    return ""


def guards(transition: Transition) -> str:
    return " and ".join([*transition.if_, *(f"not {name}" for name in transition.unless)])


def effects(transition: Transition) -> str:
    restarts = " and ".join(transition.restart)
    fails = transition.fail is not None and "fail"
    return ", ".join(filter(None, [fails, *transition.do, restarts and f"restart {restarts}"]))


# One lifecycle, for Graphviz.


def cell(text: str, colour: str, size: int = 11, bold: bool = False, look: str = 'colspan="2"') -> str:
    content = f"<b>{html.escape(text)}</b>" if bold else html.escape(text)
    return f'<td align="left" {look}><font color="{colour}" point-size="{size}">{content}</font></td>'


def wrapped(text: str, width: int, colour: str, size: int = 11) -> list[str]:
    return [cell(line, colour, size) for line in textwrap.wrap(text, width, break_long_words=False)]


def table(rows: Iterable[str], padding: int = 1) -> str:
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<table border="0" cellspacing="0" cellpadding="{padding}">{body}</table>'


def label(rows: Iterable[str], margin: int = 0) -> str:
    return f"<{table([f'<td>{table(rows)}</td>'], margin)}>"


def state_rows(spec: Spec, name: str) -> Iterator[str]:
    state = spec.states[name]
    width = 352 if spec.agreed or len(state.about) > 50 else 270
    yield cell(name, colours(spec, name)[0], 16, bold=True)
    yield from wrapped(state.about, 62, INK, 12)
    facts = [("holds", ", ".join(state.holds), FAINT), ("may hold", ", ".join(state.may_hold), FAINT)]
    facts += [
        *((clock, trigger(spec, clock), CLOCK) for clock in state.deadlines),
        ("lease", state.lease, CLOCK),
    ]
    yield from (
        cell(lead, colour, bold=True, look=f'width="{LEAD_WIDTH}"')
        + cell(fact, colour, look=f'width="{width - LEAD_WIDTH}"')
        for lead, fact, colour in facts
        if fact
    )


def edge_rows(spec: Spec, transitions: list[Transition]) -> Iterator[str]:
    """Neighbours that do the same are written once."""
    groups = itertools.groupby(transitions, lambda each: (effects(each), ", ".join(each.events)))
    for index, ((actions, emit), alike) in enumerate(groups):
        if index:
            yield '<td height="7"></td>'
        for each in alike:
            yield cell(each.on, INK, 13, bold=True)
            cause = trigger(spec, each.on).partition(" while ")[0]
            yield from wrapped(cause, 32, CLOCK if spec.signals[each.on].after else INK)
            yield from wrapped(guards(each) and f"[{guards(each)}]", 32, INK)
        yield from wrapped(
            actions and f"/ {actions}", 56 if len(transitions) > 4 else 24 if is_large(spec) else 28, FAINT
        )
        if emit:
            yield cell(f"emits {emit}", EVENT, 12, bold=True)


def node(spec: Spec, origin: str, dest: str) -> str:
    return f"{dest} from {origin}" if is_large(spec) and spec.states[dest].final else dest


def dot(spec: Spec) -> str:
    title = label([cell(spec.name, INK, 20, bold=True), *wrapped(spec.about, 75, FAINT, 13)], 6)
    drawn = edges(spec)
    lines = [
        f'graph [fontname="{FONT}" bgcolor="{PAPER}" compound=true newrank=true pad=0.25',
        f"nodesep={0.15 if is_large(spec) else 0.45}",
        f"ranksep=0.3 labelloc=t labeljust=l label={title}]",
        f'node [fontname="{FONT}" shape=box style="rounded,filled" penwidth=1.5 margin="0.14,0.08"]',
        f'edge [fontname="{FONT}" color="{FAINT}" penwidth=1.4 arrowsize=0.8]',
        f'start [group=spine shape=point width=0.14 color="{INK}" fillcolor="{INK}"]',
        f'start -> "{spec.initial}" [weight=8]',
    ]
    for name, state in spec.states.items():
        line, fill = colours(spec, name)
        look = f'color="{line}" fillcolor="{fill}" peripheries={1 + state.final}'
        # The usual way through runs straight down.
        if (line, fill) in (WAITING, SUCCESS) and sum(dest == name for _, dest in drawn) <= 1:
            look += " group=spine"
        nodes = dict.fromkeys(node(spec, origin, dest) for origin, dest in drawn if dest == name) or [name]
        lines += [f'"{each}" [{look} label={label(state_rows(spec, name))}]' for each in nodes]
    for name, members in spec.sets.items():
        if any(origin == name for origin, _ in drawn):
            look = f'label="{name}" fontsize=12 fontcolor="{FAINT}" color="{FAINT}" style="rounded,dashed"'
            states = " ".join(f'"{member}"' for member in members)
            lines.append(f'subgraph "cluster_{name}" {{{look} margin=18 {states}}}')
    for (origin, dest), transitions in drawn.items():
        tail, border = (
            (spec.sets[origin][-1], f'ltail="cluster_{origin}"') if origin in spec.sets else (origin, "")
        )
        look = f'color="{colours(spec, dest)[0]}" label={label(edge_rows(spec, transitions), 6)}'
        lines.append(f'"{tail}" -> "{node(spec, origin, dest)}" [{border} {look}]')
    return "digraph {\n" + "\n".join(lines) + "\n}\n"


def stamp(source: str) -> str:
    return f"<!-- source sha256 {hashlib.sha256((source + STYLE).encode()).hexdigest()} -->"


def render(source: str) -> str:
    svg = subprocess.run(
        ["dot", "-Tsvg"], input=source, stdout=subprocess.PIPE, encoding="utf-8", check=True
    ).stdout
    svg = re.sub(r"<!--.*?-->\n|<title>.*?</title>\n", "", svg[svg.index("<svg") :], flags=re.DOTALL)
    return svg.replace(">", f">\n{stamp(source)}\n{STYLE}", 1)


# One lifecycle, as a page.


def mermaid(spec: Spec) -> Iterator[str]:
    yield "stateDiagram-v2"
    yield f"[*] --> {spec.initial}"
    for name, state in spec.states.items():
        notes = [f"{clock} {trigger(spec, clock)}" for clock in state.deadlines]
        notes += [f"lease {state.lease}"] if state.lease else []
        yield f"{name} --> [*]" if state.final else f'state "{"<br>".join([name, *notes])}" as {name}'
    for each in spec.transitions:
        rule = RULES.get(spec.signals[each.on].agree or "")
        parts = [
            each.on + (f" ({rule})" if rule else ""),
            guards(each) and f"[{guards(each)}]",
            effects(each) and f"/ {effects(each)}",
            each.emit and f"emits {', '.join(each.events)}",
        ]
        for source in each.sources if each.to else ():
            yield f"{source} --> {each.to}: {'<br>'.join(filter(None, parts))}"


def markdown_table(headings: list[str], rows: Iterable[list[str]]) -> str:
    lines = (
        [cell.replace("|", r"\|") for cell in cells] for cells in (headings, ["---"] * len(headings), *rows)
    )
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def reaction(transition: Transition) -> str:
    parts = [effects(transition), *(f"emit {name}" for name in transition.events)]
    return ", ".join(filter(None, parts)) or "nothing"


def page(spec: Spec) -> str:
    reactions = [
        [f"`{each.on}`", ", ".join(origins(spec, each.sources)), guards(each), reaction(each)]
        for each in spec.transitions
        if not each.to
    ]
    signals = [
        [f"`{name}`", html.escape(signal.about, quote=False) or trigger(spec, name)]
        for name, signal in spec.signals.items()
    ]
    sets = "".join(f' "{name}" is {", ".join(members)}.' for name, members in spec.sets.items())
    parts = [
        f"<!-- Written by tools/diagrams.py from specs/{spec.name}.toml. -->\n# {spec.name}",
        html.escape(spec.about, quote=False),
        f"![The states of {spec.name}]({spec.name}.svg)",
        "## Reactions that keep the state",
        f"Of a signal's transitions, the first in the spec whose guards pass is taken.{sets}",
        markdown_table(["On", "In", "If", "Do"], reactions),
        "## Signals",
        markdown_table(["Signal", "Raised"], signals),
        "## As Mermaid",
        "```mermaid\n" + "\n    ".join(mermaid(spec)) + "\n```\n",
    ]
    return "\n\n".join(parts)


# Both sides of a KV transfer, laid out on a grid.

COLUMN, BOX_WIDTH, BOX_HEIGHT, LEFT = 262, 124, 40, 98
SENDER_Y, RECEIVER_Y, TROUBLE_Y = 168, 312, 104
MESSAGES = (
    (-0.12, "claimed", True), (0.12, "answered", False), (0.5, "dst_ready", True),
    (1.0, "chunk_ready", False), (1.52, "requested", True), (1.88, "landed", False),
    (2.18, "finished", True),
)  # fmt: skip


def text(
    x: float, y: float, words: str, colour: str, size: int = 13, bold: bool = False, anchor: str = "middle"
) -> str:
    look = f'fill="{colour}" font-size="{size}" text-anchor="{anchor}"' + ' font-weight="bold"' * bold
    return f'<text x="{x:g}" y="{y:g}" {look}>{html.escape(words)}</text>'


def arrow(x: float, y: float, to_x: float, to_y: float, colour: str, width: float = 1.5) -> str:
    """Horizontal or vertical."""
    dx, dy = ((4 + 2 * width) * ((to > at) - (to < at)) for at, to in ((x, to_x), (y, to_y)))
    head = f"M{to_x:g} {to_y:g}l{-dx - dy / 2:g} {-dy - dx / 2:g}l{dy:g} {dx:g}z"
    shaft = f'<path d="M{x:g} {y:g}L{to_x - dx:g} {to_y - dy:g}" stroke="{colour}" stroke-width="{width:g}"/>'
    return f'{shaft}<path d="{head}" fill="{colour}"/>'


def chain(spec: Spec, first: Transition) -> list[Transition]:
    """Goes on from a transition to a final state, each time by the first way with no guard and no fault."""
    found = [first]
    while not spec.states[found[-1].to].final and len(found) < len(spec.states):
        found.append(
            next(each for each in spec.transitions if found[-1].to in each.sources and is_plain(each))
        )
    return found


def is_plain(transition: Transition) -> bool:
    return (
        transition.to is not None
        and not transition.guarded
        and transition.on not in ("fault", "rank_missing")
    )


def lane(spec: Spec, state: str, column: int, y: int) -> Iterator[str]:
    """A row of states, from `state` to a final one."""
    steps = chain(spec, next(each for each in spec.transitions if state in each.sources and is_plain(each)))
    for index, name in enumerate([state, *(step.to for step in steps)]):
        x, (line, fill) = LEFT + (column + index) * COLUMN, colours(spec, name)
        shape = (
            f'x="{x - BOX_WIDTH / 2:g}" y="{y - BOX_HEIGHT / 2:g}" width="{BOX_WIDTH}" height="{BOX_HEIGHT}"'
        )
        border = 3 if spec.states[name].final else 1.5
        yield f'<rect {shape} rx="9" fill="{fill}" stroke="{line}" stroke-width="{border}"/>'
        yield text(x, y + 5, name, line, 15, bold=True)
    for index, step in enumerate(steps):
        x = LEFT + (column + index) * COLUMN + BOX_WIDTH / 2
        middle = x + (COLUMN - BOX_WIDTH) / 2
        yield arrow(x, y, x + COLUMN - BOX_WIDTH - 2, y, colours(spec, step.to)[0])
        yield text(middle, y - 20, RULES[spec.signals[step.on].agree], FAINT, 11)
        yield text(middle, y - 6, step.on, INK)
        if step.events:
            yield text(middle, y + 17, step.events[-1], EVENT, 12, bold=True)


def side(spec: Spec, title: str, y: int, outwards: int) -> Iterator[str]:
    fault, x = spec.leaving(spec.initial, "fault")[0], LEFT + 2 * COLUMN
    frame = f'x="26" y="{y - 38}" width="{2 * COLUMN + BOX_WIDTH + 20}" height="76" rx="12"'
    yield f'<rect {frame} fill="none" stroke="{FAINT}" stroke-dasharray="4 4"/>'
    yield from lane(spec, spec.initial, 0, y)
    yield from lane(spec, fault.to, 2, y + outwards * TROUBLE_Y)
    yield arrow(x, y + outwards * 38, x, y + outwards * (TROUBLE_Y - BOX_HEIGHT / 2 - 1), TROUBLE[0])
    yield text(
        x - 10, y + outwards * 60 + 4, f"fault on {RULES[spec.signals['fault'].agree]}", INK, anchor="end"
    )
    yield text(24, y + outwards * 62 + 6, title, INK, 17, bold=True, anchor="start")


def overview(sender: Spec, receiver: Spec) -> str:
    width, height = 3 * COLUMN + BOX_WIDTH + 62, SENDER_Y + RECEIVER_Y
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 24 {width} {height - 48}"',
        f'width="{width}" font-family="{FONT}">',
        STYLE,
        f'<rect y="24" width="{width}" height="{height - 48}" rx="8" fill="{PAPER}"/>',
        *side(sender, "Prefill: KVSender", SENDER_Y, -1),
        *side(receiver, "Decode: KVReceiver", RECEIVER_Y, 1),
        text(
            24, height - 42, "In purple: the events that poll() returns", EVENT, 12, bold=True, anchor="start"
        ),
    ]
    for column, signal, is_for_sender in MESSAGES:
        x, ends = LEFT + column * COLUMN, (SENDER_Y + 42, RECEIVER_Y - 42)
        start, stop = ends[::-1] if is_for_sender else ends
        colour, width, words = (WAITING[0], 5, "KV bytes") if signal == "landed" else (FAINT, 1.2, signal)
        parts += [
            arrow(x, start, x, stop, colour, width),
            text(x + 6, height / 2 + 4, words, colour, 12, anchor="start"),
        ]
    return "\n".join([*parts, "</svg>\n"])


# The files.


def sources(specs_folder: Path) -> tuple[dict[str, str], dict[str, str]]:
    """By file name: the text of those written here, and the source of those that Graphviz draws."""
    specs = {name: merged.spec() for name, merged in read_folder(specs_folder).items()}
    written = {f"{name}.md": page(spec) for name, spec in specs.items()}
    written["overview.svg"] = overview(specs["kv_send"], specs["kv_receive"])
    return written, {f"{name}.svg": dot(spec) for name, spec in specs.items()}


def stale(specs_folder: Path, folder: Path) -> list[str]:
    written, drawn = sources(specs_folder)
    present = {
        path.name: path.read_text("utf-8") for path in folder.iterdir() if path.suffix in (".md", ".svg")
    }
    current = {name for name, content in written.items() if present.get(name) == content}
    current |= {name for name, source in drawn.items() if stamp(source) in present.get(name, "")}
    return sorted({*written, *drawn, *present} - current)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--specs", type=Path, metavar="DIR", help="draw this folder, as Config.spec_dir")
    parser.add_argument("--out", type=Path, metavar="DIR", help="with --specs: default DIR/diagrams")
    arguments = parser.parse_args()
    specs_folder = arguments.specs or ROOT / "specs"
    folder = arguments.out or (arguments.specs or ROOT / "docs") / "diagrams"
    if not arguments.check:
        try:
            written, drawn = sources(specs_folder)
            written |= {name: render(source) for name, source in drawn.items()}
        except SpecError as error:
            sys.exit(str(error))
        except FileNotFoundError:
            sys.exit("drawing needs Graphviz's dot: apt-get install graphviz")
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in written.items():
            (folder / name).write_text(content, "utf-8")
    if (arguments.check or not arguments.specs) and (names := stale(specs_folder, folder)):
        sys.exit(f"stale, or without a spec, in {folder}: {', '.join(names)}")


if __name__ == "__main__":
    main()
