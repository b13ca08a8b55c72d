"""Beam search over a stream: the decoder's state is fed back, and one encoder frame is repeated for each hypothesis.

python examples/streaming_decoder.py
"""

import tempfile

import numpy as np
import paddle
from paddle.static import InputSpec

from predictor import AnalysisConfig, create_predictor

BEAM, WIDTH, VOCABULARY = 4, 16, 10


class Step(paddle.nn.Layer):
    """An untrained stand-in for a transducer's prediction and joint networks."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.cell = paddle.nn.Embedding(VOCABULARY, WIDTH), paddle.nn.GRUCell(WIDTH, WIDTH)
        self.joint = paddle.nn.Linear(WIDTH, VOCABULARY)

    def forward(self, frame, token, parent, state):
        # Choosing each hypothesis's parent inside the model lets the state come back untouched.
        state = self.cell(self.embed(token), paddle.gather(state, parent))[0]
        return paddle.nn.functional.log_softmax(self.joint(paddle.tanh(frame + state))), state


with tempfile.TemporaryDirectory() as folder:
    vectors, numbers = ([None, WIDTH], "float32"), ([None], "int64")
    specs = [
        InputSpec(*vectors, "frame"),
        InputSpec(*numbers, "token"),
        InputSpec(*numbers, "parent"),
        InputSpec(*vectors, "state"),
    ]
    paddle.jit.save(paddle.jit.to_static(Step(), input_spec=specs, full_graph=True), f"{folder}/inference")
    model = create_predictor(AnalysisConfig(folder))

frame, token, parent, state = map(model.get_input_handle, ["frame", "token", "parent", "state"])
log_probabilities, next_state = map(model.get_output_handle, model.get_output_names())
state.copy_from_cpu(np.zeros((1, WIDTH), "float32"))
tokens, parents, scores, hypotheses = np.array([0]), np.array([0]), np.zeros(1), [[]]

for encoded in np.random.default_rng(0).normal(size=(12, WIDTH)).astype("float32"):
    frame.share_external_data(np.broadcast_to(encoded, (len(tokens), WIDTH)))
    token.share_external_data(tokens)
    parent.share_external_data(parents)
    model.zero_copy_run()
    state.share_external_data(next_state)  # No copy, and the next run does not write over it.
    totals = (scores[:, None] + log_probabilities.numpy()).ravel()
    best = np.argsort(-totals)[:BEAM]
    scores, (parents, tokens) = totals[best], np.divmod(best, VOCABULARY)
    hypotheses = [[*hypotheses[index], int(last)] for index, last in zip(parents, tokens)]

print(model.backend, hypotheses[0])
