"""The manual's Python samples run as written, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import tercet

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def samples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if samples(page)], ids=lambda p: p.name)
def test_samples_run(page):
    names = {}
    with tercet.record_backends() as plans:
        for sample in samples(page):
            exec(sample, names)
    assert any(plan.operator.endswith("_backward") for plan in plans)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_exist(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
