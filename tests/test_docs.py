import re
import runpy

from amdllm.config.compose import compose_job
from amdllm.config.schema import own_defaults
from amdllm.config.shipped import RECIPES
from amdllm.config.trees import flatten
from amdllm.models.support import ARCHITECTURES
from tests.support.commands import REPOSITORY

DOCS = REPOSITORY / "docs"


def test_the_table_of_workarounds_is_current():
    assert runpy.run_path(DOCS / "workarounds_table.py")["page"]() == (DOCS / "workarounds.md").read_text()


def test_every_key_recipe_and_architecture_is_documented():
    keys = flatten(own_defaults())
    expected = {
        "configuration.md": [key for key in keys if not key.startswith(("workarounds.", "tune.", "ab."))],
        "tuning.md": [key for key in keys if key.startswith("tune.")],
        "tuned-files.md": [key for key in keys if key.startswith("ab.")],
        "recipes.md": [path.stem for path in RECIPES.glob("*.yaml")],
        "tuned-path.md": ARCHITECTURES,
    }
    for page, names in expected.items():
        assert [name for name in names if f"`{name}`" not in (DOCS / page).read_text()] == []


def test_every_command_shown_composes():
    text = "\n".join(page.read_text() for page in [REPOSITORY / "README.md", *DOCS.glob("*.md")]).replace("\\\n", " ")
    commands = re.findall(r"amdllm[. ](?:train|plan|tune|ab) ((?:\+recipe|model)=[^`#\n]*)", text)
    assert len(commands) > 5
    for words in commands:
        assert compose_job(words.split()).config.model
