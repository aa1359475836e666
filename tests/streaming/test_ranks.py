"""Real gloo ranks. One launch runs all the scenarios of `on_ranks.py`."""

import json

import pytest

from tests.helpers import python
from tests.streaming import on_ranks


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    file = tmp_path_factory.mktemp("ranks") / "errors.json"
    python(on_ranks.__file__, file, ranks=4)
    return json.loads(file.read_text())


@pytest.mark.parametrize("name", [name for name, *_ in on_ranks.SCENARIOS])
def test_on_ranks(errors, name):
    assert not errors[name], errors[name]
