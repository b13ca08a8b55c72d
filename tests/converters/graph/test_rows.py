import numpy as np
import onnx
import onnx_ir as ir
import paddle
import paddle.nn.functional as F
import pytest

from converters.graph import graphs
from converters.graph.rows import keeps_rows_apart
from tests.converters.graph.random_graphs import opened, outcome, random_feeds, random_graph
from tests.models import onnx_model
from tests.oracle import assert_same, export, floats, plain_graph, session_for, weight

X = floats(3, 4, 6)
APART = {
    "layers": lambda x: F.softmax(F.layer_norm(F.linear(x, weight(floats(6, 5))), 5)).mean(axis=1),
    "attention": lambda x: F.softmax(x @ x.transpose([0, 2, 1])) @ x,
    "through_another_axis": lambda x: (x.transpose([1, 0, 2])[1:3] * 2).sum(axis=0),
    "merged_and_restored": lambda x: F.relu(x.reshape([-1, 6])).reshape([paddle.shape(x)[0], 24]),
    "shared_token": lambda x: paddle.concat([weight(floats(1, 1, 6)).expand([paddle.shape(x)[0], -1, -1]), x], axis=1),
    "best_class": lambda x: (x.argmax(axis=-1), paddle.topk(x, 2)[0]),
}
MIXED = {
    "centred_on_the_batch": lambda x: x - x.mean(axis=0, keepdim=True),
    "scaled_by_the_maximum": lambda x: x / x.abs().max(),
    "softmax_over_rows": lambda x: F.softmax(x, 0),
    "reversed": lambda x: x.flip(0),
    "running_total": lambda x: x.cumsum(0),
    "similarities": lambda x: x[:, 0] @ x[:, 0].T,
    "reads_the_batch_size": lambda x: x * paddle.shape(x)[0].astype("float32"),
    "numbered_rows": lambda x: x[:, 0, 0] + paddle.arange(paddle.shape(x)[0]).astype("float32"),
    "interleaved": lambda x: x.transpose([1, 0, 2]).reshape([-1, 4, 6]),
    "rows_across_a_reshape": lambda x: x.reshape([4, -1, 6]).transpose([1, 0, 2]),
    "crossed_broadcast": lambda x: x[:, 0, :1] + x[:, 0, 0],
    "selected_boxes": lambda x: x[x[:, 0, 0] > 0],
    "one_output_without_rows": lambda x: (x * 2, x.sum()),
    "frames_across_rows": lambda x: F.relu(x[:, 0].reshape([-1, 4])).reshape([paddle.shape(x)[0], -1]),
    "a_fixed_number_of_rows": lambda x: x.expand([3, 4, 6]),
    "noise": lambda x: x + paddle.rand([1, 4, 6]),
}


@pytest.mark.parametrize("name", [*APART, *MIXED])
def test_the_proof(name, tmp_path):
    graph = plain_graph(export(tmp_path, (APART | MIXED)[name], X))
    graphs.prune(graph)
    assert keeps_rows_apart(graph) == (name in APART)
    if name in APART:
        session = session_for(graph)
        one_by_one = zip(*(session.run(None, {"x0": row[None]}) for row in X))
        assert_same(session.run(None, {"x0": X}), list(map(np.concatenate, one_by_one)))


def test_whatever_passes_gives_each_row_the_same_answer_alone_and_in_company():
    passed = answered = 0
    for seed in range(4000):
        graph, rng = random_graph(seed), np.random.default_rng(seed)
        graphs.prune(graph)
        if not keeps_rows_apart(graph) or not (session := opened(graph)):
            continue
        passed += 1
        for rows in (2, 3, 4, 6):
            feeds = random_feeds(graph, rows, rng)
            alone = [outcome(session, {name: x[[row]] for name, x in feeds.items()}) for row in range(rows)]
            together = outcome(session, feeds)
            assert (together is None) == any(result is None for result in alone), (seed, graph)
            if together is not None:
                np.testing.assert_allclose(together, np.concatenate(alone), atol=1e-4, err_msg=f"{seed} {graph}")
                answered += 1
    assert passed > 500 and answered > 1500


def test_dynamic_quantisation_mixes_rows_through_its_scale():
    text = "(float[n, 4] x) => (float[n, 4] y) { q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z) }"
    model = onnx.shape_inference.infer_shapes(onnx.load_from_string(onnx_model(text)))
    assert not keeps_rows_apart(ir.from_proto(model).graph)
