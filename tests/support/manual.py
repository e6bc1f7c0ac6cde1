"""The manual's pages, and what they hold."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def page_name(page):
    return str(page.relative_to(ROOT)).removeprefix("docs/")


def blocks(page, language):
    """``python`` marks a sample that runs in one process, and ``py`` one that does not."""
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def needs_torchrun(page):
    return bool(re.search(r"torchrun --nproc-per-node \d+ example\.py", page.read_text()))
