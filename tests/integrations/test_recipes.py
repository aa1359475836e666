import warnings

import pytest
import torch

from tests.helpers import ROOT, run_page

PAGES = [ROOT / "docs/unpad.md", *sorted(ROOT.glob("docs/recipes/*.md"))]
READS_ITS_PADDING = {"speech.md"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_recipes_run_and_print_what_the_page_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run_page(page)
    is_warned = any("padding changes" in str(each.message) for each in caught)
    assert is_warned == (page.name in READS_ITS_PADDING)
    assert not [each for each in caught if str(each.message).startswith("unpad ")]
