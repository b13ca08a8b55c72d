"""Each repair changes the programs that need it, leaves the others alone, and gives Paddle's answer."""

import json

import numpy as np
import paddle
import pytest
from paddle.base import core
from paddle.base.proto import framework_pb2 as pb

from converters.paddle_model.legacy import repairs
from converters.paddle_model.opening import open_model
from converters.paddle_model.program import Block, Op, Program, TensorType, Value, parse_program, tagged
from converters.repairs import repair
from converters.repairs.attributes import narrow_float_attributes
from converters.repairs.dataflow import drop_dead_operators
from converters.sources.finding import find_model
from converters.worker.isolation import isolated
from tests.faults import without_repair
from tests.oracle import assert_same, export, floats, legacy_op, paddle_outputs, plain_graph, session_for, weight

X = floats(3, 4)
FLOAT = TensorType(np.dtype("float32"), (3, 4))


def program_in(folder):
    with open_model(find_model(folder)) as model:
        return parse_program(model.document(), model.is_legacy)


def outline(program):
    return [(op.name, json.dumps(op.tagged_attrs), [value.type for value in op.results]) for op in program.body.walk()]


def fires(name, folder):
    repaired, unrepaired = program_in(folder), program_in(folder)
    repair(repaired)
    with without_repair(name):
        repair(unrepaired)
    return outline(repaired) != outline(unrepaired)


def assert_matches_paddle(folder, *inputs):
    feeds = {f"x{index}": array for index, array in enumerate(inputs)}
    assert_same(session_for(plain_graph(folder)).run(None, feeds), paddle_outputs(folder, feeds))


def edit_description(folder, edit):
    """Turns today's export into what an older exporter wrote."""
    path = folder / "inference.pdmodel"
    description = pb.ProgramDesc.FromString(path.read_bytes())
    edit(description)
    path.write_bytes(description.SerializeToString())


def declare_scalars_as_vectors(description):
    for var in (var for block in description.blocks for var in block.vars):
        if var.type.type == pb.VarType.DENSE_TENSOR and not var.type.dense_tensor.tensor.dims:
            var.type.dense_tensor.tensor.dims.append(1)


class Doubled(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x):
        return x.tanh() * 2

    @staticmethod
    def backward(context, gradient):
        return gradient


def with_py_layer(x):
    return Doubled.apply(x) * 3


def with_write(x):
    y = x * 2
    y[0] = 1.0
    return y * y


def add(x):
    return legacy_op("elementwise_add", {"X": x, "Y": x}, dtypes=[x.dtype], axis=-1)


def negate(x, dtype="bool"):
    return legacy_op("logical_not", {"X": x}, dtypes=[dtype])


def copied_in_branch(x):
    paddle.logical_not = negate  # Exports are forked.
    return paddle.static.nn.cond(x.mean() > 0, lambda: x * 2, lambda: x)


def declare_copies_as_placeholders(description):
    copies = {op.outputs[0].arguments[0] for op in description.blocks[2].ops if op.type == "assign"}
    for var in (var for block in description.blocks for var in block.vars if var.name in copies):
        var.type.dense_tensor.tensor.dims[:] = [1]


# Repair: (function, input, export options) where it fires, then where it does not.
PROGRAMS = {
    "inline_py_layers": [(with_py_layer, X, {"traced": True}), (paddle.tanh, X, {})],
    "remove_mutation": [(with_write, X, {"traced": True}), (paddle.tanh, X, {})],
    "correct_result_types sizes": [(lambda x: paddle.diag(x, 2).flatten(), X[0], {}), (paddle.diag_embed, X, {})],
    "correct_result_types dtype": [(lambda x: x.equal_all(x), X, {}), (lambda x: x.equal(x), X, {})],
    "widen_int16_inputs": [(add, np.int16([30000, -5]), {"legacy": True}), (add, np.int32([3]), {"legacy": True})],
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("needed", [True, False], ids=["fires", "idle"])
def test_program_repair(tmp_path, name, needed):
    function, x, options = PROGRAMS[name][not needed]
    export(tmp_path, function, x, **options)
    assert fires(name.split()[0], tmp_path) == needed
    assert_matches_paddle(tmp_path, x)


@pytest.mark.parametrize("needed", [True, False], ids=["fires", "idle"])
def test_replace_placeholder_ranks(tmp_path, needed):
    export(tmp_path, copied_in_branch, X, legacy=True)
    if needed:
        edit_description(tmp_path, declare_copies_as_placeholders)
    assert fires("replace_placeholder_ranks", tmp_path) == needed
    assert_matches_paddle(tmp_path, -abs(X))


def test_an_expand_may_be_saved_with_its_sizes_out_of_line(tmp_path):
    def line_up_from_the_left(description):
        for var in description.blocks[0].vars:
            if len(dims := var.type.dense_tensor.tensor.dims) == 3:
                dims[:] = [-1, 1, 3]

    export(tmp_path, lambda x: x.expand([2, -1, 3]).mean(1), x := floats(4, 1), legacy=True)
    edit_description(tmp_path, line_up_from_the_left)
    assert fires("correct_result_types", tmp_path)
    assert_matches_paddle(tmp_path, x)


def test_a_batch_norm_called_twice_reads_its_saved_statistics(tmp_path):
    def twice(x):
        names = {"Scale": 0, "Bias": 1, "Mean": 2, "Variance": 3}
        inputs = {name: weight(floats(4, low=0.5, seed=seed)) for name, seed in names.items()}
        for _ in range(2):
            helper = paddle.base.layer_helper.LayerHelper("batch_norm")
            outputs = {
                n: helper.create_variable_for_type_inference("float32") for n in ("Y", "SavedMean", "SavedVariance")
            }
            outputs |= {"MeanOut": inputs["Mean"], "VarianceOut": inputs["Variance"]}
            helper.append_op(type="batch_norm", inputs={"X": x, **inputs}, outputs=outputs, attrs={"is_test": True})
            x = outputs["Y"]
        return x

    export(tmp_path, twice, X, legacy=True)
    assert_matches_paddle(tmp_path, X)


def test_drop_dead_operators_keeps_inputs_and_what_outputs_need():
    x, unused, needed, dead = (Value(FLOAT) for _ in range(4))
    rows = [("data", [], [x]), ("data", [], [unused]), ("sin", [x], [needed]), ("cos", [x], [dead])]
    ops = [Op(name, f"1.{name}", *ports, {}) for name, *ports in [*rows, ("fetch", [needed], [Value(FLOAT)])]]
    program = Program(Block([], ops))
    drop_dead_operators(program)
    assert [op.name for op in program.body.ops] == ["data", "data", "sin", "fetch"]


def test_a_dead_operator_does_not_block_conversion(tmp_path):
    def bypass_sin(description):
        ops = description.blocks[0].ops
        dead = next(op for op in ops if op.type == "sin")
        source, result = dead.inputs[0].arguments[0], dead.outputs[0].arguments[0]
        for slot in (slot for op in ops for slot in op.inputs if result in slot.arguments):
            slot.arguments[:] = [source]

    export(tmp_path, lambda x: add(legacy_op("sin", {"X": x})), X, legacy=True)
    edit_description(tmp_path, bypass_sin)
    assert fires("drop_dead_operators", tmp_path)
    plain_graph(tmp_path, {"sin": lambda g, x: 1 / 0})
    assert_matches_paddle(tmp_path, X)


@pytest.mark.parametrize(("name", "expected"), [("left_to_paddle2onnx", "0.a_f32"), ("full", "0.a_f64")])
def test_narrow_float_attributes_spares_our_lowerings(name, expected):
    attrs = {"one": tagged("0.a_f64", 0.5), "many": tagged("0.a_f64", [0.5])}
    narrow_float_attributes(Program(Block([], [Op(name, f"1.{name}", [], [], attrs)])))
    assert attrs == {"one": tagged(expected, 0.5), "many": tagged(expected, [0.5])}


def test_paddle2onnx_reads_narrowed_attributes(tmp_path):
    export(tmp_path, lambda x: paddle.nn.functional.leaky_relu(x, 0.3), X)
    got = session_for(plain_graph(tmp_path)).run(None, {"x0": X})
    assert_same(got, paddle_outputs(tmp_path, {"x0": X}))


def changes_description(step, folder):
    def run():
        program = core.ProgramDesc((folder / "inference.pdmodel").read_bytes())
        before = program.serialize_to_string()
        step(program)
        return program.serialize_to_string() != before

    return isolated(run)


def scalars(x):
    total = legacy_op("reduce_sum", {"X": x}, dim=[0], reduce_all=True, keep_dim=False)
    corner = legacy_op("slice", {"Input": x}, axes=[0, 1], starts=[0, 1], ends=[1, 2], decrease_axis=[0, 1])
    kept = legacy_op("slice", {"Input": x}, axes=[0, 1], starts=[0, 1], ends=[1, 2], decrease_axis=[0])
    return total, corner, kept, legacy_op("elementwise_mul", {"X": total, "Y": corner}, axis=-1)


@pytest.mark.parametrize("needed", [True, False], ids=["fires", "idle"])
def test_update_ranks(tmp_path, needed):
    export(tmp_path, scalars, X, legacy=True)
    if needed:
        edit_description(tmp_path, declare_scalars_as_vectors)
    assert [op.results[0].type.rank for op in program_in(tmp_path).outputs] == [0, 0, 1, 0]
    assert_matches_paddle(tmp_path, X)


@pytest.mark.parametrize("whole", [True, False], ids=["fires", "idle"])
def test_spell_out_whole_reductions(tmp_path, whole):
    def reductions(x):
        kinds = ("reduce_sum", "reduce_mean", "reduce_max")
        return [legacy_op(kind, {"X": x}, dim=[0], reduce_all=whole, keep_dim=True) for kind in kinds]

    export(tmp_path, reductions, X, legacy=True)
    assert changes_description(repairs.spell_out_whole_reductions, tmp_path) == whole
    assert_matches_paddle(tmp_path, X)


@pytest.mark.parametrize("axis", [0, -1], ids=["fires", "idle"])
def test_align_broadcasts(tmp_path, axis):
    inputs = floats(3, 3, low=0.1), floats(3)
    export(tmp_path, lambda x, y: legacy_op("elementwise_pow", {"X": x, "Y": y}, axis=axis), *inputs, legacy=True)
    assert changes_description(repairs.align_broadcasts, tmp_path) == (axis == 0)
    assert_matches_paddle(tmp_path, *inputs)


@pytest.mark.parametrize(
    ("dtype", "text", "needed"),
    [("int32", "2147483647", True), ("int64", str(2**40 + 1), True), ("float64", "0.1", True), ("int64", "7", False)],
)
def test_keep_exact_constants(tmp_path, dtype, text, needed):
    def difference(x):
        code = {"int32": pb.VarType.INT32, "int64": pb.VarType.INT64, "float64": pb.VarType.FP64}[dtype]
        constant = legacy_op("fill_constant", {}, dtypes=[dtype], shape=[2], dtype=code, value=0.0, str_value=text)
        constant.op.desc._set_float32_attr("value", float(text))
        return legacy_op("elementwise_sub", {"X": constant, "Y": x}, dtypes=[dtype], axis=-1)

    x = np.array([text]).astype(dtype)
    export(tmp_path, difference, x, legacy=True)
    assert changes_description(repairs.keep_exact_constants, tmp_path) == needed
    assert_matches_paddle(tmp_path, x)


@pytest.mark.parametrize("decreased", [[0], []], ids=["fires", "idle"])
def test_restore_decreased_axes(tmp_path, decreased):
    bounds = {"axes": [0, 1], "starts": [1, 0], "ends": [2, 4], "strides": [1, 2], "infer_flags": [1, 1]}
    export(
        tmp_path, lambda x: legacy_op("strided_slice", {"Input": x}, decrease_axis=decreased, **bounds), X, legacy=True
    )
    assert [op.attrs["decrease_axis"] for op in program_in(tmp_path).body.ops if op.name == "strided_slice"] == [
        decreased
    ]
    assert_matches_paddle(tmp_path, X)


def append_in_branch(x):
    paddle.logical_not = negate
    items = paddle.tensor.create_array("float32", [x])

    def append():
        return paddle.tensor.array_write(x * 2, paddle.tensor.array_length(items), items)

    joined = paddle.static.nn.cond(x.mean() > 0, append, lambda: items)
    return paddle.tensor.manipulation.tensor_array_to_tensor(joined, axis=0)[0]


@pytest.mark.parametrize(("function", "needed"), [(append_in_branch, True), (copied_in_branch, False)])
def test_unwrap_appends_in_branches(tmp_path, function, needed):
    export(tmp_path, function, X, legacy=True)
    assert changes_description(repairs.unwrap_appends_in_branches, tmp_path) == needed
    for x in (abs(X), -abs(X)):
        assert_matches_paddle(tmp_path, x)
