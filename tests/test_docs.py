import os
import re
import sys
from functools import partial
from pathlib import Path

import pytest
from helpers import ROOT

import mtrl_jax
from mtrl_jax.recipe import Recipe

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tiny_run, monkeypatch):
    if page.name == "python.md":  # its run borrows the warm start, to save a minute
        monkeypatch.setattr(mtrl_jax, "train", partial(mtrl_jax.train, warm_start_from=tiny_run))
    if page.name == "adapters.md":
        pytest.importorskip("textarena"), pytest.importorskip("mcp")
        Path("examples").symlink_to(ROOT / "examples")
        monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    names = {"__name__": "example"}
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.S):
        exec(code, names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (target := page.parent / link if link else page).exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings}


@pytest.mark.parametrize(
    ("heading", "names"), [("Recipe keys", Recipe.model_fields), ("Public names", mtrl_jax.__all__)]
)
def test_the_reference_lists_exactly_what_exists(heading, names):
    section = (ROOT / "docs/reference.md").read_text().split(f"## {heading}")[1].split("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", section, re.M))
    assert set(re.findall(r"`(\w+)`", first_cells)) == set(names)


@pytest.mark.parametrize("example", ["own_environment.py:env", "loan_renewals"])
def test_the_example_environments_are_healthy(example):
    assert mtrl_jax.check(f"{ROOT}/examples/{example}")["findings"] == []


def test_every_public_name_exists():
    assert all(callable(getattr(mtrl_jax, name)) for name in mtrl_jax.__all__)
