import pytest
import torch

from tests.helpers import ROOT, run_page

pytestmark = pytest.mark.filterwarnings("ignore")

# The oldest frameworks cannot run TRL, so test_trl.py runs the page that needs it.
PAGES = [page for page in sorted(ROOT.glob("docs/recipes/*.md")) if page.name != "fine-tune.md"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_recipes_run_and_print_what_the_page_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    run_page(page)
