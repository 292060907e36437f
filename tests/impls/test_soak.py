"""A short run of the soak. `support/soak.py` tells how to start a long one."""

import pytest
from support import soak


@pytest.mark.shapes
def test_random_problems_of_every_kind_are_right():
    assert not soak.main(["150", "0"])
