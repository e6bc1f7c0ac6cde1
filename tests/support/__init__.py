"""What the tests share: the backends, seeded inputs, and comparisons with the reference."""

import pytest

pytest.register_assert_rewrite("support.compare", "support.checks", "support.operators")
