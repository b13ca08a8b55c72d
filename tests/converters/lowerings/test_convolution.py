import paddle.nn.functional as F
import pytest

from tests.oracle import case, check, floats, ints, weight


def kernel(x, *shape):
    return weight(floats(*shape, dtype=x.dtype.name.lower()))


def forward(x):
    w = kernel(x, 6, 4, 3, 2)
    return [
        F.conv2d(x, w, kernel(x, 6), stride=2, padding=1),
        F.conv2d(x, w, padding=[0, 2, 3, 1], dilation=(2, 1)),
        F.conv2d(x, w, padding="VALID", stride=(1, 3)),
        F.conv2d(x, kernel(x, 6, 2, 3, 3), groups=2),
        F.conv2d(x, kernel(x, 8, 1, 3, 3), groups=4, padding=1),
        F.conv2d(x, w, padding="SAME", dilation=2),
        *(F.conv2d(x, w, padding="SAME", stride=stride) for stride in (2, 5)),
        F.conv2d(x, kernel(x, 2, 4, 1, 1), padding="SAME", stride=3),
        F.conv2d(x.transpose([0, 2, 3, 1]), w, padding=[1, 2], stride=2, data_format="NHWC"),
        F.conv1d(x[:, :, 0], kernel(x, 2, 4, 3), padding=[1, 2], stride=2),
    ]


def transposed(x):
    w = kernel(x, 4, 3, 3, 2)
    return [
        F.conv2d_transpose(x, w, kernel(x, 3), stride=2, padding=1),
        F.conv2d_transpose(x, w, stride=(2, 3), padding=[0, 2, 1, 0], dilation=2, groups=2),
        F.conv2d_transpose(x, w, stride=3, padding=1, output_padding=(1, 2)),
        F.conv2d_transpose(x, kernel(x, 4, 1, 3, 3), stride=2, groups=4),
        *(F.conv2d_transpose(x, w, stride=stride, padding="SAME") for stride in (1, 2, 4)),
        F.conv2d_transpose(x, w, stride=2, padding="VALID"),
        F.conv2d_transpose(x.transpose([0, 2, 3, 1]), w, stride=2, padding=[1, 0], data_format="NHWC"),
        F.conv1d_transpose(x[:, :, 0], kernel(x, 4, 2, 3), stride=2, padding=1),
    ]


def volumes(x):
    w, last = kernel(x, 2, 2, 2, 3, 2), x.transpose([0, 2, 3, 4, 1])
    return [
        F.conv3d(x, w, stride=(1, 2, 1), padding=[0, 1, 1, 2, 0, 0]),
        F.conv3d(x, kernel(x, 2, 1, 2, 2, 2), groups=2, dilation=2),
        F.conv3d(last, w, stride=2, padding="SAME", data_format="NDHWC"),
        F.conv3d_transpose(x, w, stride=2, padding=1, output_padding=1),
        F.conv3d_transpose(last, w, stride=2, padding="SAME", data_format="NDHWC"),
    ]


def sized(x):
    return F.conv2d_transpose(x, kernel(x, 4, 2, 3, 3), stride=2, padding=1, output_size=[14, 15])


def sized_at_run_time(x, size):
    return F.conv2d_transpose(x, kernel(x, 4, 2, 3, 3), stride=2, padding=1, output_size=size)


def sized_volume(x):
    return F.conv3d_transpose(x, kernel(x, 2, 2, 2, 2, 2), stride=2, output_size=[9, 10, 7])


def kernel_as_input(x, w):
    return F.conv2d(x, w), F.conv2d(x, w, padding="SAME", stride=2), F.conv2d_transpose(x, w, stride=2)


X, VOLUME, FREE = floats(2, 4, 7, 8), floats(2, 2, 4, 5, 3), (0, 2, 3)
OTHERS = [(floats(1, 4, 10, 5),), (floats(0, 4, 6, 6),)]
DOUBLES = [(floats(1, 4, 10, 5, dtype="float64"),)]
SIZE = ints(2, high=1, dtype="int32") + 13

CASES = [
    case("forward", forward, X),
    case("forward_dynamic", forward, X, dynamic=FREE, more=OTHERS),
    case("forward_float64", forward, X.astype("float64"), dynamic=FREE, more=DOUBLES),
    case("transposed", transposed, X),
    case("transposed_dynamic", transposed, X, dynamic=FREE, more=OTHERS),
    case("transposed_float64", transposed, X.astype("float64"), dynamic=FREE, more=DOUBLES),
    case("volumes", volumes, VOLUME),
    case("volumes_dynamic", volumes, VOLUME, dynamic=(0, 2, 3, 4), more=[(floats(1, 2, 5, 4, 4),)]),
    case("volumes_float64", volumes, VOLUME.astype("float64")),
    case("output_size", sized, X),
    case("output_size_dynamic", sized, X, dynamic=FREE),
    case("output_size_3d", sized_volume, VOLUME),
    case(
        "output_size_as_input", sized_at_run_time, X[..., :7], SIZE, dynamic=[FREE, ()], more=[(X[..., :7], SIZE + 1)]
    ),
    case("kernel_as_input", kernel_as_input, X, floats(4, 4, 3, 2), dynamic=(2, 3), more=[(X, floats(4, 4, 1, 4))]),
]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)
