import pytest

import rlzoo
from tests.nn.test_blocks import run_example


@pytest.mark.parametrize("name", ["summarize", "check_model", "fit", "list_models"])
def test_the_example_in_a_public_docstring(name):
    run_example(getattr(rlzoo, name))
