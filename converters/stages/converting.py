"""The first stage: turns a Paddle model into a portable graph, and verifies it against Paddle."""

from __future__ import annotations

import contextlib
import gc
import io
import json
import pickle
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import paddle

from converters import runtime
from converters.assembly.assembler import Assembler, Blocked
from converters.assembly.free_sizes import free_sizes, loose_axes
from converters.converted import ROWS_KEY, SIGNATURE_FORMAT, SIGNATURE_KEY, ConvertedModel
from converters.errors import ChildDiedError
from converters.graph import graphs
from converters.graph.builder import Builder
from converters.graph.checks import settle_checks
from converters.graph.nodes import placeholder
from converters.graph.packing import pack
from converters.graph.rows import keeps_rows_apart
from converters.options import ConversionOptions, Feeds
from converters.paddle_model import native
from converters.paddle_model.legacy import translation
from converters.paddle_model.opening import PaddleModel, open_model
from converters.paddle_model.outputs import with_lod_outputs
from converters.paddle_model.program import Json, Op, Program, TensorType, Value, parse_program
from converters.repairs import repair
from converters.report import Blocker, ConversionReport, Verification
from converters.rewrites import rewrite
from converters.samples.inputs import PROBES_KEY, RecordedProbes
from converters.size_steps import OPERANDS_KEY
from converters.sources.files import PaddleSource
from converters.verification.engines import Engines, Reference
from converters.verification.ort_runner import OrtRunner, RunFailed
from converters.verification.roles import describe_inputs
from converters.verification.verifier import Verifier
from converters.worker.channel import Channel, Unpickler


def warm_up() -> None:
    """Pays once for what every job would otherwise set up after its fork."""
    Builder().Abs(placeholder(np.int64, [1]))
    translation.program_version()


def convert_job(channel: Channel, source: PaddleSource, options: ConversionOptions, lowerings: bytes) -> ConvertedModel:
    if lowerings:
        options = replace(options, lowerings=Unpickler(io.BytesIO(lowerings)).load())
    native.load_libraries(options.paddle_libraries)
    return convert_source(source, options, channel.report_progress)


def convert_source(
    source: PaddleSource, options: ConversionOptions, progress: Callable[[str], None] = lambda _: None
) -> ConvertedModel:
    progress("reading the model")
    with open_model(source) as model:
        for sample in options.samples:
            if not _is_as_declared(sample, model):
                options = replace(options, free_sizes=True)
        try:
            document = with_lod_outputs(model.document())
        except (ChildDiedError, RuntimeError, ValueError) as error:
            return ConvertedModel(_untranslatable(model, error))
        try:
            return _Conversion(model, document, options, progress).run()
        except Blocked as blocked:
            return ConvertedModel(ConversionReport(_with_version_advice(blocked.blockers, document)))
        except Exception as error:  # A fault of ours must not keep the model from running on Paddle.
            traceback.print_exc()
            return ConvertedModel(ConversionReport(failure=f"{type(error).__name__}: {runtime.summary(error)}"))


class _Conversion:
    def __init__(
        self, model: PaddleModel, document: Json, options: ConversionOptions, progress: Callable[[str], None]
    ) -> None:
        self._model, self._document, self._options, self._progress = model, document, options, progress
        # Repairs edit attributes in place, and verification needs the document as Paddle saved it.
        self._program = parse_program(pickle.loads(pickle.dumps(document)), model.is_legacy)
        repair(self._program)
        if options.free_sizes:
            free_sizes(self._program)
        progress("converting operators")
        self._assembler = Assembler(self._program, model.weights, options.lowerings)

    def run(self) -> ConvertedModel:
        converted = self._attempt(self._options.rewrite)
        if converted.report or not self._options.rewrite or converted.report.verification.diverges_at:
            return converted
        # No operator is at fault, so a rewrite may be; the plain graph is still far better than none.
        plain = self._attempt(rewritten=False)
        if plain.report:
            plain.report.drop_rewrites(converted.report.failure or converted.report.verification.detail)
        return plain

    def _attempt(self, rewritten: bool) -> ConvertedModel:
        self._progress("building the graph")
        try:
            converted = self._build(rewritten)
            gc.collect()  # The graph's rearranged weights must be gone before Paddle loads its own copy.
            runtime.trim_heap()
            runner = self._opened(converted)
        except Blocked:
            raise
        except Exception as error:
            traceback.print_exc()
            return ConvertedModel(ConversionReport(failure=f"its graph does not load: {runtime.summary(error)}"))
        if not self._options.verify:
            converted.report.verification = Verification("skipped", "verification is switched off")
            return _with_probes(converted, RecordedProbes(describe_inputs(self._program), []))
        self._progress("comparing with Paddle")
        verifier = Verifier(self._engines(rewritten, Reference(self._model, self._document), runner), converted)
        converted.report.verification = verifier.verify(self._options.samples)
        return _with_probes(converted, verifier.probes) if converted.report else ConvertedModel(converted.report)

    def _engines(self, rewritten: bool, paddle: Reference, ours: OrtRunner) -> Engines:
        def build(inner: Sequence[Value], replaced: Sequence[Value], plain: bool) -> OrtRunner:
            with _as_failed_run():
                return self._runner(rewritten and not plain, inner, replaced)

        def convert(document: Json) -> Engines:
            with _as_failed_run():
                edited = _Conversion(self._model, document, self._options, lambda _: None)
                reference = Reference(self._model, document, is_edited=True)
                return edited._engines(rewritten, reference, edited._runner(rewritten))

        return Engines(self._program, paddle, ours, build, convert)

    def _runner(self, rewritten: bool, inner: Sequence[Value] = (), replaced: Sequence[Value] = ()) -> OrtRunner:
        return self._opened(self._build(rewritten, inner, replaced))

    def _opened(self, converted: ConvertedModel) -> OrtRunner:
        return OrtRunner(converted, self._options.ort_libraries, limits_loops=not self._options.samples)

    def _build(self, rewritten: bool, inner: Sequence[Value] = (), replaced: Sequence[Value] = ()) -> ConvertedModel:
        graph = self._assembler.build(inner, replaced)
        metadata = {} if inner else {OPERANDS_KEY: self._assembler.operand_record(graph)}
        graphs.prune(graph)
        settle_checks(graph)
        metadata[ROWS_KEY] = json.dumps(not inner and keeps_rows_apart(graph))
        counts = rewrite(graph) if rewritten else {}
        model = graphs.as_model(graph)
        model.metadata_props.update(_metadata(self._program, graph) | metadata)
        return pack(model, ConversionReport(rewrites=counts, converted_by=self._assembler.shares))


def _with_probes(converted: ConvertedModel, probes: RecordedProbes) -> ConvertedModel:
    """Protobuf merges messages that follow each other, so the graph need not be packed again."""
    entry = onnx.StringStringEntryProto(key=PROBES_KEY, value=probes.as_text())
    return replace(
        converted, graph=bytes(converted.graph) + onnx.ModelProto(metadata_props=[entry]).SerializeToString()
    )


@contextlib.contextmanager
def _as_failed_run() -> Iterator[None]:
    """A graph that only serves to look inside may fail to build, though the model's own is sound."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        raise RunFailed(runtime.summary(error)) from None


def _is_as_declared(sample: Feeds, model: PaddleModel) -> bool:
    """Raises unless it suits the model in all but its sizes."""
    inputs = model.signature()["inputs"]
    expected = {name: (dtype, len(shape)) for name, dtype, shape in inputs}
    given = {name: (array.dtype.name, array.ndim) for name, array in sample.items()}
    if given != expected:
        raise ValueError(f"A sample needs these inputs, with (dtype, rank): {expected}. It has {given}.")
    return all(size in (None, found) for name, _, shape in inputs for size, found in zip(shape, sample[name].shape))


def _metadata(program: Program, graph: ir.Graph) -> dict[str, str]:
    def describe(op: Op, value: ir.Value) -> list[object]:
        kind = op.results[0].type
        assert isinstance(kind, TensorType) and value.shape is not None
        sizes = list(value.shape)[: kind.rank]
        return [
            op.attrs["name"].rstrip("'"),
            kind.dtype.name,
            [size if isinstance(size, int) else size.value for size in sizes],
        ]

    signature = {
        "format": SIGNATURE_FORMAT,
        "inputs": list(map(describe, program.inputs, graph.inputs)),
        "outputs": list(map(describe, program.outputs, graph.outputs)),
        "loose": [loose_axes(program, op.results[0]) for op in program.inputs],
    }
    return {
        SIGNATURE_KEY: json.dumps(signature),
        "paddle_ort.source_format": "legacy" if program.legacy else "pir",
        "paddle_ort.paddle_version": paddle.__version__,
    }


def _untranslatable(model: PaddleModel, error: Exception) -> ConversionReport:
    with contextlib.suppress(AttributeError):
        if unknown := translation.unknown_operators(model.saved):
            reason = f"Paddle {paddle.__version__} does not know it; export the model again, or load its library"
            return ConversionReport([Blocker(name, "in the legacy program", reason) for name in unknown])
    return ConversionReport([Blocker("the legacy program", "translation to PIR", runtime.summary(error))])


def _with_version_advice(blockers: list[Blocker], document: Json) -> list[Blocker]:
    version = document["base_code"]["version"]
    if version <= translation.program_version():
        return blockers
    advice = (
        f" (the program has format {version}, from a newer Paddle than the {paddle.__version__} here; "
        "upgrade paddle-ort, or export with that version)"
    )
    return [replace(blocker, reason=blocker.reason + advice) for blocker in blockers]
