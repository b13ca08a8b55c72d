"""Times trained models in int16, and tuned for 99% agreement, beside float32 peers and OpenVINO's bfloat16 and int8.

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
from PIL import Image, ImageDraw, ImageFilter, ImageFont

import predictor
from benchmarks import compare, models, peers, reporting
from benchmarks.pages import WORDS, draw_page
from converters.options import Feeds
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
    """Blurred and noisy, so that many characters are close calls."""
    rng, images = random.Random(seed), []
    for _ in range(6):
        images.append(image := Image.new("L", (width, 48), rng.randint(190, 255)))
        text = f"{rng.choice(WORDS).capitalize()} {rng.randint(10, 9999)}"
        ImageDraw.Draw(image).text((6, 4), text, rng.randint(0, 70), ImageFont.load_default(rng.randint(28, 36)))
    blurred = np.stack([_planes(image.filter(ImageFilter.GaussianBlur(rng.uniform(0.5, 2.2)))) for image in images])
    noise = np.random.default_rng(seed).normal(0, 0.1, (len(images), 1, 48, width))
    return {"x": (blurred + noise).clip(-1, 1).astype(np.float32)}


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
TASKS: dict[str, tuple[str, Callable[[int], Feeds], str, int, int]] = {
    "det": ("PP-OCRv4 det", pages, "mask", 12, 40),
    "rec": ("PP-OCRv4 rec", lines, "text", 64, 170),
    "cls": ("PP-OCR cls", turned_lines, "top1", 64, 170),
    "hub_resnet50": ("ResNet-50", photographs, "top1", 256, 1000),
    "hub_minilm": ("MiniLM-L6", passages, "ranking", 256, 1000),
}


def openvino_int8(plain: Path, samples: list[Feeds], is_transformer: bool) -> Path:
    """NNCF's post-training quantisation of the unrewritten graph."""
    openvino = peers.import_openvino()
    import nncf

    kind = nncf.ModelType.TRANSFORMER if is_transformer else None
    # Its bias correction raises on PP-OCR's graphs.
    advanced = nncf.AdvancedQuantizationParameters(disable_bias_correction=not is_transformer)
    graph, dataset = openvino.Core().read_model(plain), nncf.Dataset(samples)
    with contextlib.redirect_stdout(sys.stderr):
        quantized = nncf.quantize(
            graph, dataset, model_type=kind, subset_size=len(samples), advanced_parameters=advanced
        )
    openvino.save_model(quantized, path := plain.with_name("int8.xml"), compress_to_fp16=False)
    return path


def measure(model: str, scratch: Path) -> list[str]:
    label, draw, metric, tuned_on, judged_on = TASKS[model]
    folder, seen = models.folder_of(model), list(map(draw, range(tuned_on)))
    fresh = list(map(draw, range(10_000, 10_000 + judged_on)))
    exact = predictor.AnalysisConfig(folder)
    exact.set_cpu_math_library_num_threads(THREADS)
    int16, tuned = predictor.AnalysisConfig(exact), predictor.AnalysisConfig(exact)
    int16.set_cpu_precision("int16")
    tuned.set_tuning_plan(plan := predictor.tune(exact, seen, min_agreement=AGREEMENT, metric=metric))
    print(*plan.measurements, sep="\n", file=sys.stderr)
    float_peers = [c for c in compare.contenders(folder, fresh[:1], scratch, True)[2:] if not race.is_paddle(c.name)]
    plain = scratch / "plain.onnx"
    theirs = {"bf16": str(plain), "f32": str(openvino_int8(plain, seen[:64], metric == "ranking"))}
    engines: list[Any] = [predictor.create_predictor(config) for config in (exact, int16, tuned)]
    engines += [peers.openvino(path, THREADS, {}, precision=precision) for precision, path in theirs.items()]
    want = list(map(engines.pop(0).run, fresh))
    agreements = [METRICS[metric](want, list(map(engine.run, fresh))) for engine in engines]
    del engines, want
    stop_shared_worker()
    shapes = {name: list(array.shape) for name, array in fresh[0].items()}
    field = [process.ours(int16, "int16"), process.ours(tuned, "tuned")] + [
        process.Contender(precision, "openvino", path, {"shapes": shapes, "precision": precision}, compare.PEERS)
        for precision, path in theirs.items()
    ]
    results = race.race([*float_peers, *field], fresh[:1], THREADS, 2.0)
    best = min(rival.median_ms for rival in results[: -len(field)] if rival.counts)
    chosen = f"{len(plan.int8_layers)} layers in int8" if plan.int8_layers else plan.precision
    outcomes = (
        f"{best / item.median_ms:.2f}x at {share:.1%}" for item, share in zip(results[-len(field) :], agreements)
    )
    return [label, metric, f"{best:.3g}", chosen, *outcomes]


if __name__ == "__main__":
    rows = []
    for model in sys.argv[1:] or TASKS:
        with tempfile.TemporaryDirectory() as temporary:
            rows.append(measure(model, Path(temporary)))
        print(rows[-1], file=sys.stderr)
    header = ["Model", "Metric", "Best fp32 peer, ms", "Plan", "int16", "Tuned", "OpenVINO bfloat16", "OpenVINO int8"]
    print(reporting.markdown(header, rows))
