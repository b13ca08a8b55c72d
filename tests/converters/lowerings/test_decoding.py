import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from tests.oracle import case, check, floats, ints, legacy_op


def viterbi(x, transitions, lengths):
    return [paddle.text.viterbi_decode(x, transitions, lengths, ends) for ends in (True, False)]


def crf(x, transitions, labels, lengths):
    inputs = {"Emission": x, "Transition": transitions, "Length": lengths}
    return [legacy_op("crf_decoding", inputs | more, ["ViterbiPath"], ["int64"]) for more in ({}, {"Label": labels})]


def masks(lengths, width):
    return F.sequence_mask(lengths), F.sequence_mask(lengths, 3, "float32"), F.sequence_mask(lengths, width, "bool")


def ctc(tokens, lengths):
    inputs, outputs = {"Input": tokens, "InputLength": lengths}, ("Output", "OutputLength")
    return [
        legacy_op("ctc_align", inputs, outputs, ["int64"] * 2, blank=1, merge_repeated=merge, padding_value=7)
        for merge in (True, False)
    ]


def distances(a, b, a_lengths, b_lengths):
    return [paddle._C_ops.edit_distance(a, b, a_lengths, b_lengths, normalized) for normalized in (False, True)]


X, TRANSITIONS, LENGTHS = floats(4, 6, 5), floats(5, 5), np.array([6, 1, 3, 4])
SHORTER = [(X, TRANSITIONS, np.array([2, 0, 4, 1])), (X[:1, :1], TRANSITIONS, np.array([1]))]
TIES = (np.round(X), np.round(TRANSITIONS), LENGTHS)

CASES = [
    case("viterbi", viterbi, X, TRANSITIONS, LENGTHS, dynamic=[(0, 1), (), (0,)], more=[*SHORTER, TIES]),
    case("viterbi_float64", viterbi, X.astype("float64"), TRANSITIONS.astype("float64"), LENGTHS, dynamic=()),
    case("crf", crf, X, floats(7, 5), ints(4, 6), np.array([5, 0, 1, 4]), dynamic=[(0,), (), (0,), (0,)], legacy=True),
    case(
        "gather_tree", F.gather_tree, ints(5, 2, 3, high=50), ints(5, 2, 3, high=3), more=[(ints(1, 2, 3, high=3),) * 2]
    ),
    case("sequence_mask", masks, ints(2, 3), np.int32([6]), more=[(ints(1, 3, high=2), np.int32([1]))]),
    case("sequence_mask_int32", F.sequence_mask, ints(4, dtype="int32")),
    case("ctc_align", ctc, ints(4, 9, high=3), np.array([[9], [0], [4], [7]]), legacy=True),
    case(
        "edit_distance",
        distances,
        ints(4, 6, high=3),
        ints(4, 5, high=3),
        np.array([6, 0, 3, 5]),
        np.array([5, 2, 1, 4]),
    ),
]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)
