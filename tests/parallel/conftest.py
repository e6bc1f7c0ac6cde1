import pytest

from support.ranks import Ranks


@pytest.fixture(scope="session")
def ranks():
    """Four processes that all the tests of this pytest process share."""
    pool = Ranks()
    yield pool
    pool.close()
