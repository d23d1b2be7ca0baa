"""The docs' links resolve, and they cover every command, recipe, mode, scorer and supported architecture."""

import re

import pytest

from amdllm.core.commands import COMMANDS
from amdllm.core.config.shipped import RECIPES
from amdllm.rewards.scorer import NAMES
from tests.support.commands import REPOSITORY

DOCS = REPOSITORY / "docs"
PAGES = [*sorted(REPOSITORY.glob("*.md")), *sorted(DOCS.glob("*.md"))]


def prose(page):
    """A page without its code blocks, where `#` starts a comment."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def undocumented(names, page):
    assert names
    return [name for name in names if f"`{name}`" not in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_to_a_file_and_to_one_heading(page):
    def resolves(name, anchor):
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchors(target).count(anchor) == 1)

    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page))
    assert [f"{name}#{anchor}" for name, anchor in links if not resolves(name, anchor)] == []


def test_the_readme_links_to_every_page():
    readme = REPOSITORY / "README.md"
    paths = [page.relative_to(REPOSITORY) for page in PAGES if page != readme]
    assert [path for path in paths if f"({path})" not in readme.read_text()] == []


def test_the_readme_lists_every_command():
    assert undocumented(COMMANDS, REPOSITORY / "README.md") == []


def test_every_recipe_and_mode_is_documented():
    assert undocumented([path.stem for path in RECIPES.rglob("*.yaml")], DOCS / "training.md") == []


def test_every_scorer_is_documented():
    assert undocumented(NAMES, DOCS / "data-and-rewards.md") == []


def test_the_architecture_page_names_every_package():
    packages = [f"{path.parent.name}/" for path in REPOSITORY.glob("amdllm/*/__init__.py")]
    assert undocumented(packages, DOCS / "architecture.md") == []
