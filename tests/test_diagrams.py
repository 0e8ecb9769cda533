"""The diagrams say what the specs say. None of this needs Graphviz."""

import shutil
from xml.etree import ElementTree

import pytest

from pdfsm.fsm import loader
from tools import diagrams

SPECS, FOLDER = diagrams.ROOT / "specs", diagrams.ROOT / "docs" / "diagrams"


def edited(tmp_path, name, old, new):
    path = shutil.copytree(SPECS, tmp_path / "specs") / f"{name}.toml"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    return path


def test_they_are_current():
    assert diagrams.stale(SPECS, FOLDER) == [], "run tools/run diagrams"


def test_a_changed_spec_makes_its_files_stale(tmp_path):
    specs = edited(tmp_path, "kv_send", 'emit = "Succeeded"', 'emit = "Other"').parent
    expected = ["kv_fan_out.md", "kv_fan_out.svg", "kv_send.md", "kv_send.svg", "overview.svg"]
    assert diagrams.stale(specs, FOLDER) == expected


def test_a_changed_base_makes_the_files_of_its_children_stale(tmp_path):
    specs = edited(tmp_path, "send", 'emit = "Bootstrapped"', 'emit = "Other"').parent
    expected = [
        f"{name}.{kind}" for name in ("embedding_send", "kv_fan_out", "kv_send") for kind in ("md", "svg")
    ]
    assert diagrams.stale(specs, FOLDER) == [*expected, "overview.svg"]


@pytest.mark.parametrize("name", sorted({path.stem for path in SPECS.glob("*.toml")} - {"send", "receive"}))
def test_nothing_in_a_spec_is_left_out(name):
    spec = loader.merge(name, SPECS).spec()
    picture = " ".join(ElementTree.parse(FOLDER / f"{spec.name}.svg").getroot().itertext())
    tables, _, mermaid = (FOLDER / f"{spec.name}.md").read_text().partition("```mermaid")
    for each in spec.transitions:
        for name in filter(None, (each.on, each.to, each.emit, *each.if_, *each.unless, *each.do)):
            assert (name in picture and name in mermaid) if each.to else name in tables
    for state in spec.states.values():
        for name in (*state.deadlines, *(spec.signals[clock].after for clock in state.deadlines)):
            assert name in picture and name in mermaid


def test_the_overview_leads_each_side_to_both_endings():
    words = list(ElementTree.parse(FOLDER / "overview.svg").getroot().itertext())
    assert (words.count("Success"), words.count("Draining")) == (2, 2)


def test_prose_stays_text(tmp_path):
    spec = loader.merge("peer", edited(tmp_path, "peer", 'about = "', 'about = "<i>a|b</i> & ').parent).spec()
    assert "<i>" not in diagrams.dot(spec) + diagrams.page(spec)
    assert "&lt;i&gt;a|b" in diagrams.dot(spec) and r"| &lt;i&gt;a\|b" in diagrams.page(spec)
