"""Tunes trained models for 99% agreement, and times the plans beside float32 peers and OpenVINO's own int8.

python -m benchmarks.tuned [NAME ...]

Tuning sees one set of samples; the agreement that is printed comes from another.
"""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from PIL import Image, ImageDraw, ImageFont

import predictor
from benchmarks import compare, models, peers, reporting
from benchmarks.pages import WORDS, draw_page
from converters import conversion
from converters.graph import packing
from converters.options import ConversionOptions, Feeds
from converters.sources.files import PaddleSource, find_model
from converters.worker.client import stop_shared_worker
from predictor.timing import process, race
from predictor.tuning.metrics import METRICS

THREADS, AGREEMENT = 2, 0.99
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _planes(image: Image.Image, mean: object = 0.5, deviation: object = 0.5) -> np.ndarray:
    return np.ascontiguousarray(((np.asarray(image.convert("RGB")) / 255 - mean) / deviation).transpose(2, 0, 1), "f")


def pages(seed: int) -> Feeds:
    return {"x": _planes(draw_page(640, 640, seed))[None]}


def lines(seed: int, width: int = 320) -> Feeds:
    rng, images = random.Random(seed), []
    for _ in range(6):
        images.append(image := Image.new("L", (width, 48), rng.randint(190, 255)))
        text = f"{rng.choice(WORDS).capitalize()} {rng.randint(10, 9999)}"
        ImageDraw.Draw(image).text((6, 4), text, rng.randint(0, 70), ImageFont.load_default(rng.randint(28, 36)))
    return {"x": np.stack([_planes(image) for image in images])}


def turned_lines(seed: int) -> Feeds:
    batch = lines(seed, 192)["x"]
    return {"x": np.concatenate([batch[:3], batch[3:, :, ::-1, ::-1]])}


def photographs(seed: int) -> Feeds:
    """Crops of the sample photographs that scikit-image ships."""
    from skimage import data

    rng = random.Random(seed)
    photo = Image.fromarray(rng.choice([data.astronaut, data.chelsea, data.coffee, data.rocket, data.camera])())
    side = int(min(photo.size) * rng.uniform(0.7, 1))
    left, top = (rng.randint(0, size - side) for size in photo.size)
    return {
        "image": _planes(photo.resize((224, 224), box=(left, top, left + side, top + side)), _MEAN, _DEVIATION)[None]
    }


@functools.cache
def _tokenizer() -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").compile()


def passages(seed: int) -> Feeds:
    """Each four seeds share a topic of a few words, so that a passage has near neighbours."""
    topic, rng = random.Random(seed // 4).sample(WORDS, 4), random.Random(seed)
    text = " ".join(f"The {rng.choice(topic)} is near the {rng.choice(topic + WORDS[:2])}." for _ in range(30))
    return {"input_ids": np.array([_tokenizer().encode(text).ids], np.int64)}


# (label, samples, metric, how many to tune on and to judge on)
TASKS: dict[str, tuple[str, Callable[[int], Feeds], str, int]] = {
    "det": ("PP-OCRv4 det", pages, "mask", 12),
    "rec": ("PP-OCRv4 rec", lines, "text", 64),
    "cls": ("PP-OCR cls", turned_lines, "top1", 64),
    "hub_resnet50": ("ResNet-50", photographs, "top1", 256),
    "hub_minilm": ("MiniLM-L6", passages, "ranking", 256),
}


def openvino_int8(folder: Path, samples: list[Feeds], scratch: Path, is_transformer: bool) -> Path:
    """NNCF's post-training quantisation of the unrewritten graph."""
    openvino = peers.import_openvino()
    import nncf

    source = find_model(folder)
    assert isinstance(source, PaddleSource)
    (plain,) = packing.save(conversion.convert(source, ConversionOptions(rewrite=False)), scratch / "plain.onnx")
    kind = nncf.ModelType.TRANSFORMER if is_transformer else None
    # Its bias correction raises on PP-OCR's graphs.
    advanced = nncf.AdvancedQuantizationParameters(disable_bias_correction=not is_transformer)
    graph, dataset = openvino.Core().read_model(plain), nncf.Dataset(samples)
    with contextlib.redirect_stdout(sys.stderr):
        quantized = nncf.quantize(
            graph, dataset, model_type=kind, subset_size=len(samples), advanced_parameters=advanced
        )
    openvino.save_model(quantized, scratch / "int8.xml", compress_to_fp16=False)
    return scratch / "int8.xml"


def measure(model: str, scratch: Path) -> list[str]:
    label, draw, metric, count = TASKS[model]
    folder = models.folder_of(model)
    seen, fresh = ([draw(seed) for seed in range(start, start + count)] for start in (0, 1000))
    config = predictor.AnalysisConfig(folder)
    config.set_cpu_math_library_num_threads(THREADS)
    want = list(map(predictor.create_predictor(config).run, fresh))
    config.set_tuning_plan(plan := predictor.tune(config, seen, min_agreement=AGREEMENT, metric=metric))
    print(*plan.measurements, sep="\n", file=sys.stderr)
    theirs = str(openvino_int8(folder, seen[:128:2], scratch, metric == "ranking"))
    engines = predictor.create_predictor(config), peers.openvino(theirs, THREADS, {})
    agreements = [METRICS[metric](want, list(map(engine.run, fresh))) for engine in engines]
    del engines
    stop_shared_worker()
    rechecks = any(node.op_type == "If" for node in onnx.load_from_string(plan.graph).graph.node)
    float_peers = [
        c for c in compare.contenders(folder, fresh[:1], scratch)[1:] if c.name not in ("Paddle", race.REFERENCE)
    ]
    shapes = {"shapes": {name: list(array.shape) for name, array in fresh[0].items()}}
    field = [*float_peers, process.ours(config), process.Contender("int8", "openvino", theirs, shapes, compare.PEERS)]
    # The time of a plan that rechecks depends on the input, and the race takes the mean over those it is given.
    *rivals, ours, int8 = race.race(field, fresh[: 128 if rechecks else 1], THREADS, 1.5)
    best = min(rival.median_ms for rival in rivals if not rival.failure)
    chosen = plan.precision + (f", {len(plan.float_layers)} layers in fp32" if plan.float_layers else "")
    chosen += (", close calls rechecked" if rechecks else "") + (" on OpenVINO" if plan.provider == "openvino" else "")
    outcomes = (f"{best / result.median_ms:.2f}x at {share:.1%}" for result, share in zip((ours, int8), agreements))
    return [label, metric, chosen, f"{best:.3g}", *outcomes]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        rows = []
        for model in sys.argv[1:] or TASKS:
            rows.append(measure(model, Path(temporary)))
            print(rows[-1], file=sys.stderr)
    print(reporting.markdown(["Model", "Metric", "Plan", "Best fp32 peer, ms", "Tuned", "OpenVINO's int8"], rows))
