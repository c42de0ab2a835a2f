"""The manual's links lead somewhere, and its first command gives the name that later pages use."""

import re
from pathlib import Path

import pytest

from coevolve.cli import main
from coevolve.formats.experiment import read_experiment

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").glob("*.md"))


def prose(page: Path) -> str:
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def links(page: Path) -> list[tuple[Path, str]]:
    found = re.findall(r"\]\((?!https?://)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_relative_link_and_anchor_resolves():
    broken = [
        f"{page.name} → {target.name}#{anchor}"
        for page in (README, ROOT / "CHANGELOG.md", *PAGES)
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    assert {page.resolve() for page in PAGES} <= {target for target, _ in links(README)}


@pytest.mark.parametrize(
    ("folder", "name"), [("refunds", "refunds"), ('_My "agent" (2)', "My-agent-2"), ("退款", "starter")]
)
def test_init_names_the_experiment_after_its_folder(tmp_path, capfd, folder, name):
    assert main(["init", str(tmp_path / folder)]) == 0
    assert read_experiment(tmp_path / folder).settings.name == name
    assert f"Wrote the experiment {name} " in capfd.readouterr().out
