import pytest
from hypothesis import settings

pytest.register_assert_rewrite(
    "tests.helpers", "tests.integrations.common", "tests.integrations.loops"
)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=100
)
settings.load_profile("seeded")
