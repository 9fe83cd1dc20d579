import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def example(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


def test_the_spec_guide(cli):
    Path("block.toml").write_text(example("docs/specs.md", "toml"))
    commands = example("docs/specs.md", "sh").splitlines()
    assert [cli(*command.split()[1:]).status for command in commands] == [0, 0, 0]


def test_the_python_guide():
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL):
        exec(code, names)
    assert names["y"].any()


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / (path or page.name)
        assert target.exists() and (not anchor or anchor in anchors(target)), link


@pytest.mark.slow
def test_the_training_guide(capsys):
    pytest.importorskip("convgen.torch_backend").placements(clear=True)
    exec(code := example("docs/training.md", "python"), {})
    assert capsys.readouterr().out.splitlines() == re.findall("^# (.*)", code, re.MULTILINE)
