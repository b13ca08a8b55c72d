import contextlib

import pytest

from tests.converters.kernels.harness import TARGETS, compared, tiny_caches
from tests.converters.kernels.random_networks import random_images, random_network


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("number", range(14))
def test_any_network_at_any_size_on_any_threads(number, target):
    seed = number + 100 * len(target.name)
    with tiny_caches() if number % 4 else contextlib.nullcontext():
        assert "Region" in compared(lambda: random_network(seed), target, random_images(seed)).left
