"""`multiclass_nms` in standard ONNX operators.

ONNX's NonMaxSuppression lists the survivors of all images and classes in one array of unknown length. Writing their
scores back into a dense table lets one TopK pad, sort and cut each image, with ties going to the lower row and then
the lower class, as in our kernels.
"""

import onnx
import onnx.parser

OPSET = 18

_GRAPH = """
<ir_version: {ir_version}, opset_import: ["" : {opset}]>
nms (float[batch, rows, 4] all_boxes, float[batch, rows, 4] clipped_boxes, float[batch, rows, classes] all_scores)
    => (float[batch, {limit}, 4] boxes, float[batch, {limit}] scores, int64[batch, {limit}] labels, int64[batch] counts)
<
    int64[1] limit = {{{limit}}},
    float[1] iou_threshold = {{{iou_threshold}}},
    float[1] score_threshold = {{{score_threshold}}},
    int64[3] row_before_class = {{0, 2, 1}},
    int64[2] one_list_per_image = {{0, -1}},
    int64[4] room_for_limit = {{0, 0, 0, {limit}}},
    int64[1] axis_1 = {{1}},
    int64[1] axis_2 = {{2}},
    float no_score = {{-1}},
    float zero = {{0}},
    int64 first_row = {{0}},
    int64 no_label = {{-1}}
>
{{
    scores_by_class = Transpose <perm = [0, 2, 1]> (all_scores)
    selected = NonMaxSuppression (all_boxes, scores_by_class, limit, iou_threshold, score_threshold)
    survivors = Gather <axis = 1> (selected, row_before_class)
    survivor_scores = GatherND (all_scores, survivors)
    table_shape = Shape (all_scores)
    empty_table = Expand (no_score, table_shape)
    table = ScatterND (empty_table, survivors, survivor_scores)

    flat_table = Reshape (table, one_list_per_image)
    padded_table = Pad (flat_table, room_for_limit, no_score)
    best_scores, best = TopK <axis = 1> (padded_table, limit)
    found = Greater (best_scores, no_score)
    scores = Where (found, best_scores, zero)
    found_as_number = Cast <to = 7> (found)
    counts = ReduceSum <keepdims = 0> (found_as_number, axis_1)

    class_count = Shape <start = 2> (all_scores)
    best_classes = Mod (best, class_count)
    labels = Where (found, best_classes, no_label)

    best_rows = Div (best, class_count)
    safe_rows = Where (found, best_rows, first_row)
    row_indices = Unsqueeze (safe_rows, axis_2)
    best_boxes = GatherND <batch_dims = 1> (clipped_boxes, row_indices)
    found_per_side = Unsqueeze (found, axis_2)
    boxes = Where (found_per_side, best_boxes, zero)
}}
"""


def nms_graph(score_threshold: float, iou_threshold: float, max_detections: int, ir_version: int) -> onnx.ModelProto:
    """Suppresses by `all_boxes`, and returns the same rows of `clipped_boxes`."""
    text = _GRAPH.format(
        ir_version=ir_version,
        opset=OPSET,
        limit=max_detections,
        iou_threshold=f"{iou_threshold:.12f}",
        score_threshold=f"{score_threshold:.12f}",
    )
    return onnx.parser.parse_model(text)
