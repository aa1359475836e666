import re
from importlib import import_module
from operator import attrgetter

import pytest

import omniloader
from tests.helpers import ROOT, run_page

# The frameworks' pages run in tests/integrations.
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text() and page.name != "unpad.md"
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_print_what_the_page_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page)


def test_the_reference_is_exactly_the_public_names():
    entries = re.findall(r"^::: (.*)", (ROOT / "docs/reference.md").read_text(), re.MULTILINE)
    names = [entry.split(".")[-1] for entry in entries if ".integrations." not in entry]
    assert sorted(names) == sorted(omniloader.__all__)


def test_the_architecture_page_names_code_that_exists():
    places = re.findall(r"`(\S+\.py)`: `([\w.]+)`", (ROOT / "docs/architecture.md").read_text())
    assert places
    for path, name in places:
        module = import_module("omniloader." + path.removesuffix(".py").replace("/", "."))
        assert callable(attrgetter(name)(module))


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(
        r"^python3 .* -s tests$", (ROOT / "README.md").read_text(), re.MULTILINE
    )
    assert command in (ROOT / ".ci/run").read_text()
