"""Inputs shared by the tests of detection operators."""

import numpy as np

from tests.oracle import floats


def boxes(*shape, extent=20.0, smallest=2.0, largest=14.0, seed=0):
    corner = floats(*shape, 2, low=0, high=extent, seed=seed)
    return np.concatenate([corner, corner + floats(*shape, 2, low=smallest, high=largest, seed=seed + 1)], axis=-1)


def scores(*shape, seed=0):
    return floats(*shape, low=0, high=1, seed=seed)


def counts(*values):
    return np.array(values, "int32")
