import re
import subprocess
import sys
from pathlib import Path

import attrs
import pytest

import pdfsm
from tools import headline

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_readme_example_runs():
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    result = subprocess.run([sys.executable, "-c", example], capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    assert "RemotePrefillDone(request_id='r1', first_token=FirstToken(id=7" in result.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_every_public_name_and_setting_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in pdfsm.__all__ if not re.search(rf"\b{name}\b", text)] == []
    assert all(getattr(pdfsm, name) is not None for name in pdfsm.__all__)
    settings = (ROOT / "docs" / "configuration.md").read_text()
    assert [field.name for field in attrs.fields(pdfsm.Config) if f"`{field.name}`" not in settings] == []


def test_the_chart_shows_the_table_s_figures():
    page = (headline.DOCS / "performance.md").read_text()
    assert (headline.DOCS / "headline.svg").read_text() == headline.chart(page), (
        "run python -m tools.headline"
    )
