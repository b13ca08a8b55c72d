"""Inputs that Paddle refuses, or answers from outside its buffers, fail by a check that every provider honours."""

import functools

import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from benchmarks.sweep.engines import our_engine
from benchmarks.sweep.mutations import mutations
from benchmarks.sweep.subjects import from_tables
from converters.options import ConversionOptions
from converters.sources.finding import find_model
from converters.stages.converting import convert_source
from tests.oracle import plain_graph, session_for

# A row of the differential tables, and mutations of its input as the sweep names them.
REFUSED = {
    "boxes.decode.free": "x1.shape[0]=1 x2.shape[1]=1 x2.shape[2]=1",
    "boxes.prior_box": "x0.shape[1]=0",
    "boxes.yolo_box": "x1.shape[0]=1",
    "eigenvalues.eigvalsh": "x0.shape[1]=1 x0[i]=nan",
    "interpolation.channels_last": "x0.shape[1]=0",
    "linalg.any_size": "x0.shape[1]=5 x0[:]=nan",
    "linalg.solve.free": "x1.shape[1]=0 x1[i]=inf",
    "losses.classes": "x1[i]=-1 x1[i]=100 x1[i]=2**32",
    "losses.pairs": "x0.shape[0]=1 x0[i]=nan",
    "nms.matrix": "x0.shape[0]=1 x0.shape[1]=41",
    "nms.multiclass_per_roi": "x2[i]=-1 x2[i]=next x1.shape[0]=2",
    "proposals.collect": "x4[i]=0 x2.shape[0]=8",
    "proposals.distribute": "x1[i]=-1 x1[i]=next x0[i]=inf",
    "proposals.generate_proposals": "x2.shape[0]=1 x3.shape[0]=1 x2[i]=nan",
    "quantization.own_scale.free": "x0.shape[0]=0 x0[i]=nan",
    "rois.roi_align": "x2[i]=-1 x2[i]=next x0.shape[0]=1 x1[i]=nan x0.shape[2]=0",
    "sampling.bilinear": "x1[i]=nan x1[i]=huge",
    "searching.bincount": "x0[i]=-1 x0[i]=max",
    "searching.histogram": "x0[i]=inf",
    "searching.nanmedian": "x0.shape[1]=0",
    "searching.searchsorted": "x1.shape[0]=1",
    "searching.unique_axis.free": "x0.shape[1]=0 x0[i]=nan",
    "spectral.frames": "x0.shape[2]=2",
    "unary.atan2_float32": "x1.shape[0]=1",
}


@functools.cache
def subjects():
    return {subject.name: subject for subject in from_tables()}


@pytest.mark.parametrize("name", REFUSED)
def test_fails_by_a_check(tmp_path, name):
    subject = subjects()[name]
    session = session_for(plain_graph(subject.save(tmp_path)))
    changed = mutations(subject.feeds, [(key, axis) for key, x in subject.feeds.items() for axis in range(x.ndim)])
    session.run(None, subject.feeds)
    for mutation in REFUSED[name].split():
        with pytest.raises(Fail, match="check: "):
            session.run(None, changed[mutation])


@pytest.mark.parametrize(
    "name, emptied",
    [
        ("proposals.collect", ("x0", "x2")),  # The counts read nothing of the boxes but their number.
        ("boxes.prior_box_float64", ("x0",)),  # The variances are a constant.
    ],
)
def test_a_check_stays_where_the_second_output_does_not_read_its_operand(tmp_path, name, emptied):
    subject = subjects()[name].part(1)
    run = our_engine(convert_source(find_model(subject.save(tmp_path)), ConversionOptions(verify=False)))
    run(subject.feeds)
    with pytest.raises((Fail, RuntimeError), match="check: "):
        run(subject.feeds | {key: subject.feeds[key][:0] for key in emptied})
