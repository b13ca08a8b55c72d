"""OLD_PYTHON record.py FILE.npz [NAME ...]: adds small 1.x programs, and an old Paddle's answers, to a file.

It runs on Paddle 1.8 to 2.6, and so on Python 3.7. A case whose operator that Paddle lacks is left out.
"""

import os
import sys
import tempfile
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # With more, density_prior_box orders its ratios by chance.

import numpy as np
import paddle

if hasattr(paddle, "enable_static"):
    paddle.enable_static()
fluid = paddle.base if hasattr(paddle, "base") else paddle.fluid
CASES = {}


class Lacking(Exception):
    pass


def floats(*shape, low=-2.0, high=2.0, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(low, high, shape).astype("float32")


def ints(*shape, high=4, dtype="int64"):
    return np.random.default_rng(shape).integers(0, high, shape).astype(dtype)


def boxes(*shape, seed=0):
    corner = floats(*shape, 2, low=0, high=30, seed=seed)
    return np.concatenate([corner, corner + floats(*shape, 2, low=5, high=30, seed=seed + 1)], -1)


def chances(*shape, seed=0):
    return floats(*shape, low=0, high=1, seed=seed)


def op(kind, outputs="Out", **arguments):
    """Appends an operator. `outputs` are slots, with "*N" for a list and ":dtype" for other than float32."""
    schema = fluid.framework.OpProtoHolder.instance().op_proto_map.get(kind)
    if schema is None or (kind == "pad2d" and hasattr(paddle, "base")):  # Paddle 2.6 has no kernel for it.
        raise Lacking(kind)
    helper, slots = fluid.layer_helper.LayerHelper(kind), {slot.name for slot in schema.inputs}
    results = {}
    for word in outputs.split():
        slot, _, dtype = word.partition(":")
        slot, _, count = slot.partition("*")
        results[slot] = [helper.create_variable_for_type_inference(dtype or "float32") for _ in range(int(count or 1))]
    inputs = {name: value for name, value in arguments.items() if name in slots}
    attrs = {name: value for name, value in arguments.items() if name not in slots}
    helper.append_op(type=kind, inputs=inputs, outputs=results, attrs=attrs)
    made = [result for listed in results.values() for result in listed]
    return made if len(made) > 1 else made[0]


def const(array):
    array = np.asarray(array)
    dtype = fluid.framework.convert_np_dtype_to_dtype_(array.dtype)
    values = {"fp32_values" if array.dtype.kind == "f" else "int32_values": array.ravel().tolist()}
    return op("assign_value", f"Out:{array.dtype.name}", shape=list(array.shape), dtype=dtype, **values)


def case(name, function, *inputs, more=(), free=(0,)):
    """`more` are further inputs for the same program. `free` are the axes that inputs of rank 4 leave open."""
    CASES[name] = (function, [inputs, *more], free)


def simple(kind, outputs="Out", *, uses=({},), free=(0,), name=None, **arguments):
    """One operator, with each of the attributes in `uses`. The arrays among the arguments are its inputs."""
    fed = {slot: value for slot, value in arguments.items() if isinstance(value, np.ndarray)}

    def network(*inputs):
        made = (op(kind, outputs, **{**arguments, **dict(zip(fed, inputs)), **use}) for use in uses)
        return [result[0] if isinstance(result, list) else result for result in made]

    case(name or kind, network, *fed.values(), free=free)


IMAGE, ANY_SIZE = floats(2, 4, 5, 6), (0, 2, 3)
INFO = np.array([[48, 64, 1.5], [60, 52, 0.8]], "float32")

simple("expand", X=IMAGE, expand_times=[1, 2, 1, 3], free=ANY_SIZE)
simple("expand_as", X=floats(2, 2, 1, 3), target_tensor=IMAGE, free=())
simple("flatten", X=IMAGE, uses=[{"axis": axis} for axis in range(5)], free=ANY_SIZE)
simple("flatten2", "Out XShape", X=IMAGE, uses=[{"axis": axis} for axis in range(5)], free=ANY_SIZE)
simple("reshape", X=IMAGE, shape=[0, -1, 3])
simple("squeeze", X=floats(2, 1, 3, 1), uses=[{"axes": [1]}, {"axes": [1, 3]}])
simple("unsqueeze", X=IMAGE, axes=[1, 3])
simple("transpose", X=IMAGE, axis=[0, 2, 3, 1])
case("top_k", lambda x: op("top_k", "Out Indices:int64", X=x, k=2), IMAGE)
simple("diag", Diagonal=floats(3))
simple("minus", X=IMAGE, Y=floats(2, 4, 5, 6, seed=1))
simple("fill_zeros_like", X=IMAGE)
simple("crop", X=IMAGE, shape=[-1, 2, 3, 3], offsets=[0, 1, 2, 1])
simple("crop", name="crop_like", X=IMAGE, Y=floats(2, 2, 3, 3), offsets=[0, 1, 2, 1])
_PADS = [{"mode": m, "data_format": f} for m in ("constant", "reflect", "edge") for f in ("NCHW", "NHWC")]
simple("pad2d", X=IMAGE, paddings=[1, 2, 3, 0], pad_value=0.5, uses=_PADS, free=ANY_SIZE)
case("pad2d_by_tensor", lambda x: op("pad2d", X=x, Paddings=const(np.int32([1, 2, 3, 0])), paddings=[0] * 4), IMAGE)
simple("pad_constant_like", X=IMAGE, Y=floats(2, 3, 5, 2), pad_value=1.5)
_CORNERS = [{"align_corners": True}, {"align_corners": False, "align_mode": 0}, {"align_corners": False}]
for _method, _x in {"linear": IMAGE[0], "bicubic": IMAGE[:, :1], "trilinear": IMAGE[None]}.items():
    _uses = [{**use, **size} for use in _CORNERS for size in ({"scale": 1.3}, {"out_d": 3, "out_h": 7, "out_w": 4})]
    simple(f"{_method}_interp", X=_x, interp_method=_method, uses=_uses)
for _method in ("nearest", "bilinear"):
    _uses = [{**use, **size} for use in _CORNERS for size in ({"scale": 2.0}, {"out_h": 7, "out_w": 4})]
    simple(f"{_method}_interp", X=IMAGE[:, :1], interp_method=_method, uses=_uses, free=ANY_SIZE)
simple("space_to_depth", X=floats(2, 8, 4, 6), blocksize=2)
case(
    "spp",
    lambda x: [op("spp", X=x, pyramid_height=3, pooling_type=how) for how in ("max", "avg")],
    floats(2, 2, 7, 8),
    more=[(floats(1, 2, 10, 7),)],
    free=ANY_SIZE,
)
simple("add_position_encoding", X=IMAGE[0], alpha=0.5, beta=2.0)
_SUMS = {"BatchSize": chances(4) + 1, "BatchSum": floats(4), "BatchSquareSum": chances(4) + 2}
simple("data_norm", "Y Means Scales", X=floats(3, 4), **_SUMS, free=())
simple("mul", name="mul_by_a_stack", X=IMAGE, Y=floats(30, 3, 2), x_num_col_dims=2, free=())
simple("soft_relu", X=IMAGE, threshold=1.0)
simple("cos_sim", "Out XNorm YNorm", X=floats(3, 5), Y=floats(1, 5))
for _kind in ("isfinite", "isinf", "isnan"):
    _odd = [(np.float32([[1, number]]),) for number in (np.inf, np.nan)]
    case(
        _kind,
        lambda x, kind=_kind: op("cast", X=op(kind, "Out:bool", X=x), in_dtype=0, out_dtype=5),
        floats(1, 2),
        more=_odd,
    )
simple("one_hot", X=ints(5, 1), depth=4)
simple("lookup_table", W=floats(4, 3), Ids=ints(5, 2, 1), padding_idx=1)
simple("lstm_unit", "H C", X=floats(2, 12), C_prev=floats(2, 3), forget_bias=0.5)
_GRUS = [{"origin_mode": False, "activation": 3}, {"origin_mode": True}]
simple("mul", X=IMAGE, Y=floats(30, 3), x_num_col_dims=2, free=())
if paddle.__version__ < "2":  # Later ones reject these.
    case("joined_scalars", lambda x: op("concat", X=[op("mean", X=x), op("reduce_max", X=x, reduce_all=True)]), IMAGE)
    simple("linspace", Start=floats(1), Stop=floats(1, seed=1), Num=np.int32([4]), free=())
simple("polygon_box_transform", "Output", Input=IMAGE, free=ANY_SIZE)
simple("iou_similarity", X=boxes(4), Y=boxes(3, seed=2), uses=[{"box_normalized": True}, {"box_normalized": False}])


def activated_norm(x):
    statistics = {slot: const(chances(4, seed=seed)) for seed, slot in enumerate(["Scale", "Bias", "Mean", "Variance"])}
    helper = fluid.layer_helper.LayerHelper("inplace_abn")
    if "inplace_abn" not in fluid.framework.OpProtoHolder.instance().op_proto_map:
        raise Lacking("inplace_abn")
    x = op("scale", X=x)
    outputs = {slot: helper.create_variable_for_type_inference("float32") for slot in ("SavedMean", "SavedVariance")}
    outputs.update(Y=x, MeanOut=statistics["Mean"], VarianceOut=statistics["Variance"])
    attrs = {"is_test": True, "activation": "leaky_relu"}
    helper.append_op(type="inplace_abn", inputs={"X": x, **statistics}, outputs=outputs, attrs=attrs)
    return x


def overridden_sizes(x):
    rows = op("reshape2", "Out XShape", X=x, Shape=const(np.int32([2, 4, 30])), shape=[8, 3, -1])[0]
    resized = op("bilinear_interp", X=x, OutSize=const(np.int32([7, 8])), out_h=2, out_w=2)
    return [op("shape", "Out:int32", Input=op("relu", X=y)) for y in (rows, resized)]


def unpooled(x):
    window = {"ksize": [3, 2], "strides": [2, 2], "paddings": [1, 0]}
    largest, places = op("max_pool2d_with_index", "Out Mask:int32", X=x, **window)
    return op("unpool", X=largest, Indices=places, unpooling_type="max", **window)


def gru_units(x, hidden):
    weights = {"Weight": const(floats(3, 9)), "Bias": const(floats(1, 9))}
    return [op("gru_unit", "Hidden Gate ResetHiddenPrev", Input=x, HiddenPrev=hidden, **weights, **u)[0] for u in _GRUS]


def density_priors(x, image):
    sizes = {
        "fixed_sizes": [8.0, 20.0],
        "fixed_ratios": [1.0, 2.0],
        "densities": [2, 1],
        "variances": [0.1, 0.1, 0.2, 0.2],
    }
    uses = [{"clip": True}, {"clip": False, "flatten_to_2d": True, "step_w": 9.0, "step_h": 6.0, "offset": 0.3}]
    return [y for use in uses for y in op("density_prior_box", "Boxes Variances", Input=x, Image=image, **sizes, **use)]


def decode_and_assign(priors, deltas, scores):
    inputs = {"PriorBox": priors, "PriorBoxVar": const(chances(4)), "TargetBox": deltas, "BoxScore": scores}
    return op("box_decoder_and_assign", "DecodeBox OutputAssignBox", **inputs, box_clip=0.5)


case("overridden_sizes", overridden_sizes, IMAGE)
case("inplace_abn", activated_norm, IMAGE)
case("gru_unit", gru_units, floats(2, 9), floats(2, 3))
case("density_prior_box", density_priors, floats(1, 1, 3, 4), floats(1, 1, 31, 45), free=ANY_SIZE)
case("box_decoder_and_assign", decode_and_assign, boxes(5), floats(5, 12), chances(5, 3))

_NMS = {"score_threshold": 0.4, "nms_top_k": 8, "keep_top_k": 6, "background_label": 0, "normalized": False}
_SCORED = [(boxes(2, 9), chances(2, 3, 9) * np.float32(scale).reshape(2, 1, 1)) for scale in ([1, 1], [0, 1], [0, 0])]
for _kind, _outputs in (
    ("multiclass_nms", "Out"),
    ("multiclass_nms2", "Out Index:int32"),
    ("matrix_nms", "Out Index:int32"),
):
    case(
        _kind,
        lambda b, s, kind=_kind, outputs=_outputs: op(kind, outputs, BBoxes=b, Scores=s, post_threshold=0.1, **_NMS),
        *_SCORED[0],
        more=_SCORED[1:],
    )


def retinanet(deltas, scores, top_deltas, top_scores, info):
    levels = {
        "BBoxes": [deltas, top_deltas],
        "Scores": [scores, top_scores],
        "Anchors": [const(boxes(9)), const(boxes(2))],
    }
    rule = {"score_threshold": 0.8, "nms_top_k": 7, "nms_threshold": 0.3, "nms_eta": 1.0, "keep_top_k": 8}
    return op("retinanet_detection_output", **levels, ImInfo=info, **rule)


_LEVELS = floats(2, 9, 4) / 4, chances(2, 9, 3), floats(2, 2, 4) / 4, chances(2, 2, 3)
_NOTHING = (_LEVELS[0], _LEVELS[1] * 0, _LEVELS[2], _LEVELS[3] * 0, INFO)
case("retinanet_detection_output", retinanet, *_LEVELS, INFO, more=[_NOTHING])


def proposals(scores, deltas, info, size=16.0, min_size=0.0):
    shapes = {"anchor_sizes": [size], "aspect_ratios": [0.5, 2.0], "stride": [10.0, 10.0], "variances": [0.3] * 4}
    anchors, variances = op("anchor_generator", "Anchors Variances", Input=scores, **shapes)
    inputs = {"Scores": scores, "BboxDeltas": deltas, "ImInfo": info, "Anchors": anchors, "Variances": variances}
    rule = {"pre_nms_topN": 20, "post_nms_topN": 8, "nms_thresh": 0.5, "min_size": min_size, "eta": 1.0}
    return op("generate_proposals", "RpnRois RpnRoiProbs", **inputs, **rule)


def pooled_regions(scores, deltas, info):
    rois, bins = proposals(scores, deltas, info)[0], {"pooled_height": 2, "pooled_width": 2, "spatial_scale": 0.1}
    return [
        op("roi_align", X=deltas, ROIs=rois, sampling_ratio=2, **bins),
        op("roi_pool", "Out Argmax:int64", X=deltas, ROIs=rois, **bins)[0],
        op("psroi_pool", X=deltas, ROIs=rois, output_channels=2, **bins),
    ]


def two_stages(scores, deltas, info, weight=None):
    """Faster R-CNN with a pyramid, in small."""
    rois, ranks = zip(
        *(proposals(op("scale", X=scores, scale=1 - size / 99), deltas, info, size) for size in (10.0, 30.0))
    )
    rois = op(
        "collect_fpn_proposals", "FpnRois", MultiLevelRois=list(rois), MultiLevelScores=list(ranks), post_nms_topN=20
    )
    pyramid = {"min_level": 2, "max_level": 3, "refer_level": 3, "refer_scale": 16}
    *levels, order = op("distribute_fpn_proposals", "MultiFpnRois*2 RestoreIndex:int32", FpnRois=rois, **pyramid)
    bins = {"pooled_height": 1, "pooled_width": 1, "spatial_scale": 0.1, "sampling_ratio": 2}
    features = op("concat", X=[op("roi_align", X=deltas, ROIs=level, **bins) for level in levels], axis=0)
    features = op("lod_reset", X=op("gather", X=features, Index=order), Y=rois)
    classes = op("softmax", X=op("mul", X=features, Y=const(floats(8, 3))))
    classes = classes if weight is None else op("elementwise_mul", X=classes, Y=weight)
    moves = op("reshape2", "Out XShape", X=op("mul", X=features, Y=const(floats(8, 12))), shape=[-1, 3, 4])[0]
    scale = op("sequence_expand", X=op("slice", Input=info, axes=[1], starts=[2], ends=[3]), Y=rois)
    coding = {"code_type": "decode_center_size", "box_normalized": False, "axis": 1, "variance": [0.1] * 4}
    found = op("box_coder", "OutputBox", PriorBox=op("elementwise_div", X=rois, Y=scale), TargetBox=moves, **coding)
    return op("multiclass_nms", BBoxes=op("box_clip", "Output", Input=found, ImInfo=info), Scores=classes, **_NMS)


def masks_if_any(scores, deltas, info, weight):
    """Mask R-CNN's end: an output that has four axes, or is the [[-1]] of no detections."""
    found, layers = two_stages(scores, deltas, info, weight), fluid.layers
    masks = layers.create_global_var([1], 0.0, "float32")

    def pool():
        rois = op("slice", Input=found, axes=[1], starts=[2], ends=[6])
        pooled = op("roi_align", X=deltas, ROIs=rois, pooled_height=2, pooled_width=2, spatial_scale=0.1)
        layers.assign(op("lod_reset", X=pooled, Y=rois), masks)

    def pass_on():
        layers.assign(found, masks)

    layers.cond(layers.shape(found)[1] < 6, pass_on, pool)
    return found, masks


_MAPS = chances(2, 2, 5, 6), floats(2, 8, 5, 6), INFO
_ONE_IMAGE = [tuple(array[1:] for array in _MAPS)]
case("generate_proposals", lambda *inputs: proposals(*inputs, min_size=9.0), *_MAPS, free=ANY_SIZE)
case("pooled_regions", pooled_regions, *_MAPS, free=ANY_SIZE)
case("two_stages", two_stages, *_MAPS, more=_ONE_IMAGE, free=ANY_SIZE)
if paddle.__version__ < "2":  # Later ones need a size.
    case("unpool", unpooled, IMAGE, free=ANY_SIZE)
if paddle.__version__ < "2":  # Later ones write their branches in another way.
    case("masks_if_any", masks_if_any, *_MAPS, np.float32([1]), more=[(*_MAPS, np.float32([0]))], free=ANY_SIZE)


def ragged(name, function, width=4):
    """`function` gets sequences of several lengths."""

    def network(x, lengths):
        return function(op("sequence_unpad", X=x, Length=lengths))

    case(name, network, floats(3, 4, width), np.int64([2, 4, 1]))


def _column(*numbers):
    return op("cast", "Out:int64", X=const(np.int32(numbers)[:, None]), in_dtype=2, out_dtype=3)


def lstm(x, **attrs):
    weights = {"Weight": const(floats(3, 12)), "Bias": const(floats(1, 21 if attrs["use_peepholes"] else 12))}
    return op("lstm", "Hidden Cell BatchGate BatchCellPreAct", Input=x, **weights, **attrs)[0]


def gru(x, **attrs):
    weights = {"Weight": const(floats(3, 9)), "Bias": const(floats(1, 9))}
    return op("gru", "Hidden BatchGate BatchResetHiddenPrev BatchHidden", Input=x, **weights, **attrs)[0]


def recogniser(image, blank_bias):
    """CRNN, in small."""
    x = op("mul", X=op("im2sequence", X=image, kernels=[5, 1]), Y=const(floats(20, 12) / 2))
    x = op("sum", X=[lstm(x, use_peepholes=False, is_reverse=backwards) for backwards in (False, True)])
    scores = op("softmax", X=op("elementwise_add", X=x, Y=blank_bias))
    best = op("top_k", "Out Indices:int64", X=scores, k=1)[1]
    return op("ctc_align", "Output:int64", Input=best, blank=2, merge_repeated=True), scores


_POOLS = ("AVERAGE", "SUM", "SQRT", "MAX", "FIRST", "LAST")
_LSTMS = [{"use_peepholes": True}, {"use_peepholes": False, "is_reverse": True, "candidate_activation": "relu"}]
simple("im2sequence", X=IMAGE, kernels=[2, 3], strides=[2, 1], paddings=[1, 0, 0, 2], free=ANY_SIZE)
ragged("lstm", lambda x: [lstm(x, **use) for use in _LSTMS], 12)
ragged("gru", lambda x: [gru(x, activation="relu"), gru(x, origin_mode=True, is_reverse=True)], 9)
ragged("sequence_pool", lambda x: [op("sequence_pool", "Out MaxIndex:int32", X=x, pooltype=how)[0] for how in _POOLS])
ragged("sequence_softmax", lambda x: op("sequence_softmax", X=x), 1)
ragged(
    "sequence_pad", lambda x: op("sequence_pad", "Out Length:int64", X=x, PadValue=const(floats(1)), padded_length=5)
)
ragged("sequence_reverse", lambda x: op("sequence_reverse", "Y", X=x))
ragged("sequence_concat", lambda x: op("sequence_concat", X=[x, op("sequence_reverse", "Y", X=x)]))
ragged("sequence_slice", lambda x: op("sequence_slice", X=x, Offset=_column(0, 1, 0), Length=_column(1, 2, 1)))
ragged("sequence_reshape", lambda x: op("sequence_reshape", X=x, new_dim=2))
ragged("sequence_expand_as", lambda x: op("sequence_expand_as", X=const(floats(3, 2)), Y=x))
case("recogniser", recogniser, IMAGE, np.float32([0, 0, 0]), more=[(IMAGE, np.float32([0, 0, 9]))], free=(0, 3))


def recorded(name):
    function, samples, free = CASES[name]
    program = fluid.Program()
    with fluid.program_guard(program, fluid.Program()), fluid.unique_name.guard():
        inputs = [_input(program, f"x{index}", array, free) for index, array in enumerate(samples[0])]
        outputs = function(*inputs)
    outputs = list(outputs) if isinstance(outputs, (list, tuple)) else [outputs]
    executor, arrays = fluid.Executor(fluid.CPUPlace()), {}
    for number, sample in enumerate(samples):
        feeds = {var.name: array for var, array in zip(inputs, sample)}
        arrays.update({f"in{number}/{name}": array for name, array in feeds.items()})
        for index, result in enumerate(executor.run(program.clone(), feeds, outputs, return_numpy=False)):
            arrays[f"out{number}/{index}"] = np.array(result) if all(result.shape()) else _empty(outputs[index])
            arrays[f"lod{number}/{index}"] = np.array(result.lod(), "int64")
    arrays["program"] = np.frombuffer(_exported(program, inputs, outputs, executor), "uint8")
    return {f"{name}/{key}": array for key, array in arrays.items()}


def _input(program, name, array, free):
    axes = free if array.ndim == 4 else free[:1]
    shape = [-1 if axis in axes else size for axis, size in enumerate(array.shape)]
    return program.global_block().create_var(name=name, shape=shape, dtype=array.dtype, is_data=True)


def _exported(program, inputs, outputs, executor):
    with tempfile.TemporaryDirectory() as folder:
        if hasattr(paddle, "base"):
            paddle.static.save_inference_model(f"{folder}/model", inputs, outputs, executor, program=program)
        else:
            names = [var.name for var in inputs]
            fluid.io.save_inference_model(folder, names, outputs, executor, program, "model.pdmodel")
        saved = fluid.Program.parse_from_string(Path(folder, "model.pdmodel").read_bytes())
    for operator in (operator for block in saved.blocks for operator in block.ops):
        operator._remove_attr("op_callstack")  # It names this machine's files.
    return saved.desc.serialize_to_string()


def _empty(variable):
    """Paddle 1.8 hands an empty tensor over without its shape and dtype."""
    return np.zeros([0, *variable.shape[1:]], fluid.data_feeder.convert_dtype(variable.dtype))


def main(target, *names):
    arrays = dict(np.load(target)) if Path(target).exists() else {}
    for name in names or CASES:
        try:
            arrays.update(recorded(name))
        except Lacking as lacking:
            print(f"{name}: Paddle {paddle.__version__} has no {lacking}")
    np.savez_compressed(target, **arrays)


if __name__ == "__main__":
    main(*sys.argv[1:])
