"""Brings the attributes of a legacy program's operators up to date."""

from __future__ import annotations

import copy

from paddle.base import core
from paddle.base.proto import framework_pb2 as pb

from converters.paddle_model.legacy.writing import schemas

_FIELDS = {
    pb.INT: "i", pb.LONG: "l", pb.FLOAT: "f", pb.FLOAT64: "float64", pb.BOOLEAN: "b", pb.STRING: "s",
    pb.INTS: "ints", pb.LONGS: "longs", pb.FLOATS: "floats", pb.STRINGS: "strings",
}  # fmt: skip
# By operator and old name.
_RENAMED = {("flip", "dims"): "axis", ("roll", "dims"): "axis", ("trace", "dim1"): "axis1", ("trace", "dim2"): "axis2"}


def lacks_attributes(op: pb.OpDesc) -> bool:
    """Whether Paddle's executor, which fills in most new attributes itself, would miss one."""
    names = {attr.name for attr in op.attrs}
    return any((op.type, name) in _RENAMED for name in names) or (op.type == "linspace" and "dtype" not in names)


def with_current_attributes(saved_description: pb.ProgramDesc) -> pb.ProgramDesc:
    """Paddle's executor fills in new attributes and accepts old integer types. Its translator does neither."""
    description = copy.deepcopy(saved_description)
    dtypes = {var.name: var.type.dense_tensor.tensor.data_type for block in description.blocks for var in block.vars}
    for op in (op for block in description.blocks for op in block.ops if op.type in schemas()):
        for attr in op.attrs:
            attr.name = _RENAMED.get((op.type, attr.name), attr.name)
        saved = {attr.name: attr for attr in op.attrs}
        defaults = core.get_op_attrs_default_value(op.type.encode())
        if op.type == "linspace":
            defaults["dtype"] = dtypes[op.outputs[0].arguments[0]]
        for formal in schemas()[op.type].attrs:
            attr, field = saved.get(formal.name), _FIELDS.get(formal.type)
            if field and attr is None and formal.name in defaults and not formal.extra:
                op.attrs.add(name=formal.name, type=formal.type, **{field: defaults[formal.name]})
            elif attr is not None and attr.type == pb.INT and formal.type == pb.FLOAT:
                attr.type, attr.f = pb.FLOAT, attr.i
    return description
