"""Detectors' operators that told images apart by LoD. Today's versions take and give a count of rows per image."""

from __future__ import annotations

import math
from typing import Any

from paddle.base import core

from converters.paddle_model.legacy.respellings.boxes import decoded, last_pixel
from converters.paddle_model.legacy.respellings.registry import respelling
from converters.paddle_model.legacy.respellings.rows import is_empty, or_minus_one, owners, stable_order
from converters.paddle_model.legacy.writing import LeaveAsSaved, Tensor, Writer

_JUST_OVER_A_PIXEL = 1.0001


def _counted(w: Writer, kind: str, slot: str, /, **arguments: Any) -> tuple[dict[str, list[Tensor]], Tensor]:
    """An operator's results, and the counts among them."""
    results = w.results(kind, {slot: 1}, **arguments)
    return results, results[slot][0].declared([-1], "int32")


def _suppressed(w: Writer, BBoxes: Tensor, Scores: Tensor, **attrs: Any) -> dict[str, Tensor]:
    per_image = BBoxes.rows() if Scores.rank == 2 else None
    results, rows = _counted(
        w, "multiclass_nms3", "NmsRoisNum", BBoxes=BBoxes, Scores=Scores, RoisNum=per_image, **attrs
    )
    width = BBoxes.shape[2] + 2 if BBoxes.shape[2] > 0 else -1
    table, index = results["Out"][0].declared([-1, width]), results["Index"][0].declared([-1, 1], "int32")
    return {"Out": table.with_rows(rows), "Index": index.with_rows(rows)}


respelling("multiclass_nms2")(_suppressed)


@respelling("multiclass_nms")
def multiclass_nms(w: Writer, **saved: Any) -> Tensor:
    """If the whole batch has no detection, the result is [[-1]], as one image's."""
    table = _suppressed(w, **saved)["Out"]
    rows, empty = table.rows(), is_empty(table)
    return or_minus_one(table).with_rows(w.ints(rows, 1)[rows.size(0) * empty : rows.size(0) + empty])


@respelling("matrix_nms")
def matrix_nms(w: Writer, op: core.OpDesc, **saved: Any) -> dict[str, Tensor]:
    if op.outputs().get("RoisNum"):
        raise LeaveAsSaved
    results, rows = _counted(w, "matrix_nms", "RoisNum", **saved)
    table, index = results["Out"][0], results["Index"][0].declared(dtype="int32")
    return {"Out": table.with_rows(rows), "Index": index.with_rows(rows)}


@respelling("retinanet_detection_output")
def retinanet_detection_output(
    w: Writer,
    BBoxes: list[Tensor],
    Scores: list[Tensor],
    Anchors: list[Tensor],
    ImInfo: Tensor,
    score_threshold: float,
    nms_top_k: int,
    **attrs: Any,
) -> Tensor:
    """Each level's best pairs of anchor and class are decoded and suppressed together. Labels count from 1."""
    thresholds = [score_threshold] * (len(Scores) - 1) + [0.0]
    levels = [_best_pairs(w, *level, nms_top_k) for level in zip(BBoxes, Scores, Anchors, thresholds)]
    boxes, scores = (w.concat(list(parts), 1) for parts in zip(*levels))
    limits = last_pixel(ImInfo).take([0, 1, 0, 1], axis=1).unsqueeze(1)
    boxes = (boxes / ImInfo[:, 2:3].unsqueeze(1)).at_most(limits).at_least(0).declared([-1, -1, 4])
    rule = {"score_threshold": min(score_threshold, 0.0), "nms_top_k": -1, "background_label": -1, "normalized": False}
    table = _suppressed(w, boxes, scores.transpose(0, 2, 1), **rule, **attrs)["Out"]
    by_score = stable_order(0 - table[:, 1:2].squeeze(1))
    order = by_score.take(stable_order(owners(table).take(by_score)))
    return (table.take(order) + [1, 0, 0, 0, 0, 0]).with_rows(table.rows())  # noqa: RUF005


def _best_pairs(
    w: Writer, deltas: Tensor, scores: Tensor, anchors: Tensor, threshold: float, limit: int
) -> tuple[Tensor, Tensor]:
    """[image, pair, 4] and [image, pair, class]. A pair's other classes, and those below the threshold, score -1."""
    images, classes, pairs = scores.size(0), scores.size(2), scores.reshape(0, -1)
    count = pairs.size(1).at_most(limit) if limit >= 0 else pairs.size(1)
    ranked = w.results("top_k_v2", X=pairs, K=count)
    best, index = ranked["Out"][0].declared([-1, -1]), ranked["Indices"][0].declared([-1, -1], "int64").astype("int32")
    anchor = index // classes
    row = anchor + (w.arange(images) * scores.size(1)).unsqueeze(1)
    anchors, deltas = anchors.take(anchor.reshape(-1)), deltas.reshape(-1, 4).take(row.reshape(-1))
    is_own = (index % classes).unsqueeze(2).equals(w.arange(classes)).astype(best.dtype)
    counts = is_own * (best > threshold).astype(best.dtype).unsqueeze(2)
    return decoded(anchors, deltas[:, :2], deltas[:, 2:]).reshape(images, -1, 4), counts * best.unsqueeze(2) + (
        counts - 1
    )


@respelling("generate_proposals")
def generate_proposals(w: Writer, ImInfo: Tensor, **saved: Any) -> dict[str, Tensor]:
    """It measures `min_size` in the original image, and its successor in the resized one. Up to 1, they agree."""
    if saved["min_size"] > 1:
        saved |= {"BboxDeltas": _collapsing_small_boxes(w, ImInfo, **saved), "min_size": _JUST_OVER_A_PIXEL}
    results, rows = _counted(
        w, "generate_proposals_v2", "RpnRoisNum", ImShape=ImInfo[:, :2], pixel_offset=True, **saved
    )
    return {slot: results[slot][0].with_rows(rows) for slot in ("RpnRois", "RpnRoiProbs")} | {"RpnRoisNum": rows}


def _collapsing_small_boxes(
    w: Writer, info: Tensor, BboxDeltas: Tensor, Anchors: Tensor, Variances: Tensor, min_size: float, **_: Any
) -> Tensor:
    """Deltas under which the boxes that would be too small have no extent at all."""
    by_cell = BboxDeltas.transpose(0, 2, 3, 1)
    deltas = by_cell.reshape(0, -1, 4)
    scaled = deltas * Variances.reshape(-1, 4)
    boxes = decoded(Anchors.reshape(-1, 4), scaled[..., :2], scaled[..., 2:].at_most(math.log(1000 / 16)))
    boxes = boxes.at_most(info.take([1, 0, 1, 0], axis=1).unsqueeze(1) - 1).at_least(0)
    sides = (boxes[..., 2:] - boxes[..., :2]) / info[:, 2:3].unsqueeze(1) + 1
    is_small = (sides.reduce("min", 2) < min_size).astype(deltas.dtype)
    collapsed = deltas - is_small * [0, 0, 1e9, 1e9]
    return collapsed.apply("reshape2", Shape=by_cell.sizes()).declared(by_cell.shape).transpose(0, 3, 1, 2)


@respelling("collect_fpn_proposals")
def collect_fpn_proposals(w: Writer, MultiLevelRois: list[Tensor], **saved: Any) -> dict[str, Tensor]:
    saved |= {"MultiLevelRois": MultiLevelRois, "MultiLevelRoIsNum": [rois.rows() for rois in MultiLevelRois]}
    results, rows = _counted(w, "collect_fpn_proposals", "RoisNum", **saved)
    return {"FpnRois": results["FpnRois"][0].with_rows(rows), "RoisNum": rows}


@respelling("distribute_fpn_proposals")
def distribute_fpn_proposals(w: Writer, op: core.OpDesc, FpnRois: Tensor, **saved: Any) -> dict[str, Any]:
    levels = dict.fromkeys(("MultiFpnRois", "MultiLevelRoIsNum"), len(op.output("MultiFpnRois")))
    results = w.results(op.type(), levels, FpnRois=FpnRois, **{"RoisNum": FpnRois.rows()} | saved)
    counts = [rows.declared([-1], "int32") for rows in results["MultiLevelRoIsNum"]]
    results["RestoreIndex"][0].declared(dtype="int32")
    return results | {"MultiFpnRois": [rois.with_rows(rows) for rois, rows in zip(results["MultiFpnRois"], counts)]}


@respelling("roi_align", "roi_pool", "psroi_pool")
def pool_regions(w: Writer, op: core.OpDesc, ROIs: Tensor, **saved: Any) -> Tensor:
    return w.op(op.type(), ROIs=ROIs, **{"RoisNum": ROIs.rows()} | saved)
