"""transformers' DETR family: the matcher, and the IoU matrices whose diagonals the losses take.

The host's loss function builds a new criterion from the model's config in every call, so there is no object in which to
swap a matcher. The model gets a copy of that function instead, in which one global name leads to our subclass of the
criterion. All else is the host's own code, and its modules are not patched.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.loss import loss_d_fine, loss_deformable_detr, loss_rt_detr, loss_utils
from transformers.loss import loss_for_object_detection as loss_detr

from fastdet import ops
from fastdet.adapters.checks import UnsupportedModelError, known_interface, require_same, trial

Fields = dict[str, Any]  # a layer's outputs, or an image's truths
Pairs = list[tuple[Tensor, Tensor]]  # for each image, the matched queries in rising order, and their truths

# By name, because importing each model's module takes long.
_MODELS = {
    f"{name}ForObjectDetection" for name in ("Detr", "ConditionalDetr", "DeformableDetr", "RTDetr", "RTDetrV2", "DFine")
}
# Each loss function, with the name of the criterion that it builds and the class of that criterion's matcher.
_LOSSES: dict[Callable[..., Any], tuple[str, Any]] = {
    loss_detr.ForObjectDetectionLoss: ("ImageLoss", loss_detr.HungarianMatcher),
    loss_deformable_detr.DeformableDetrForObjectDetectionLoss: (
        "DeformableDetrImageLoss",
        loss_deformable_detr.DeformableDetrHungarianMatcher,
    ),
    loss_rt_detr.RTDetrForObjectDetectionLoss: ("RTDetrLoss", loss_rt_detr.RTDetrHungarianMatcher),
    loss_d_fine.DFineForObjectDetectionLoss: ("DFineLoss", loss_rt_detr.RTDetrHungarianMatcher),
}
# The host's `box_iou` also returns the unions, which no loss reads.
_IOUS = {"box_iou": lambda *boxes: (ops.box_iou(*boxes), None), "generalized_box_iou": ops.generalized_box_iou}
_METHODS_WITH_IOUS = ("loss_boxes", "loss_labels_vfl", "loss_local")


def accelerate(model: Any) -> list[str]:
    name = type(model).__name__
    base: Any = next((cls for cls in type(model).__mro__ if cls.__name__ in _MODELS and _is_hosts(cls)), None)
    if base is None:
        raise UnsupportedModelError(f"fastdet cannot accelerate {name}, only {', '.join(sorted(_MODELS))}")
    # Only the class counts, because mixed precision and device maps wrap `forward` on the object.
    for method in ("forward", "loss_function"):
        if getattr(type(model), method) is not getattr(base, method):
            raise UnsupportedModelError(f"{name} overrides {base.__name__}.{method}, and so may have another loss")
    function = model.loss_function
    if isinstance(function, _Loss):
        function = function.original
    if function not in _LOSSES or _LOSSES[function][0] not in function.__code__.co_names:
        described = getattr(function, "__name__", type(function).__name__)
        raise UnsupportedModelError(f"fastdet does not know {described}, the loss_function of this {name}")
    with known_interface("transformers", "matcher"):
        _compare_with_host(_LOSSES[function][1], model.config)
    model.loss_function = _Loss(function)
    return ["matcher", "IoUs of the loss"]


def restore(model: Any) -> None:
    loss = vars(model).get("_loss_function")
    if isinstance(loss, _Loss):
        del model._loss_function
        if loss_utils.LOSS_MAPPING.get(model.loss_type) is not loss.original:
            model.loss_function = loss.original


class _Loss:
    """One of the host's loss functions, with our criterion."""

    def __init__(self, original: Any) -> None:
        self.original = original

    # The compiler would look the copies' globals up in the host's modules, and the host's loss is no graph anyway.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        name, _ = _LOSSES[self.original]
        criterion = _subclass(self.original.__globals__[name])
        return _with_globals(self.original, {name: criterion})(*arguments, **options)


def _subclass(criterion: Any) -> type:
    def forward(self: Any, outputs: Fields, targets: list[Fields]) -> Any:
        self.matcher = _Matcher(self.matcher, [outputs, *outputs.get("auxiliary_outputs", ())], targets)
        return criterion.forward(self, outputs, targets)

    methods: dict[str, Any] = {"forward": forward}
    for name in _METHODS_WITH_IOUS:
        method: Any = getattr(criterion, name, None)
        if _is_hosts(method):
            ious = {iou: ours for iou, ours in _IOUS.items() if _is_hosts(method.__globals__.get(iou))}
            methods[name] = _with_globals(method, ious)
    return type(criterion.__name__, (criterion,), methods)


def _with_globals(function: Any, names: dict[str, Any]) -> FunctionType:
    copy = FunctionType(
        function.__code__, function.__globals__ | names, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _is_hosts(definition: Any) -> bool:
    """Not the user's own, nor a patch of theirs."""
    return getattr(definition, "__module__", "").startswith("transformers.")


class _Matcher(nn.Module):
    """Matches all layers at once, with one wait for the GPU, and then answers the criterion layer by layer."""

    def __init__(self, matcher: nn.Module, layers: list[Fields], targets: list[Fields]) -> None:
        super().__init__()
        self.costs, self.targets = _costs(matcher), targets
        # Some versions leave the denoising queries in the last layer.
        by_shape = defaultdict(list)
        for layer in layers:
            by_shape[layer["logits"].shape].append(layer)
        self.matched = [
            found
            for alike in by_shape.values()
            for found in zip(alike, _match(alike, targets, self.costs), strict=True)
        ]

    def forward(self, outputs: Fields, targets: list[Fields]) -> Pairs:
        for layer, pairs in self.matched:
            if targets is self.targets and all(outputs[key] is layer[key] for key in ("logits", "pred_boxes")):
                return pairs
        return next(_match([outputs], targets, self.costs))


def _costs(matcher: Any) -> dict[str, Any]:
    """The options of `match_queries` that give this matcher's costs."""
    kind = type(matcher)
    if all(kind is not known for _, known in _LOSSES.values()) or not _is_hosts(kind.forward):
        raise UnsupportedModelError(f"fastdet does not know this {kind.__name__}, which is not transformers' own")
    costs = {"class_weight": matcher.class_cost, "l1_weight": matcher.bbox_cost, "giou_weight": matcher.giou_cost}
    if kind is loss_deformable_detr.DeformableDetrHungarianMatcher:
        return costs | {"class_cost": "focal", "alpha": 0.25, "gamma": 2.0}
    if kind is loss_rt_detr.RTDetrHungarianMatcher and matcher.use_focal_loss:
        return costs | {"class_cost": "focal", "alpha": matcher.alpha, "gamma": matcher.gamma}
    return costs | {"class_cost": "softmax"}


@torch.no_grad()
def _match(layers: list[Fields], targets: list[Fields], costs: dict[str, Any]) -> Iterator[Pairs]:
    logits, predicted = (torch.stack([layer[key] for layer in layers]) for key in ("logits", "pred_boxes"))
    own_labels = [target["class_labels"] for target in targets]
    boxes, labels = ops.pad_targets([target["boxes"] for target in targets], own_labels)
    # The host refuses both, where the operator would take -1 for padding and would match an inverted box.
    if not ((torch.cat(own_labels) >= 0).all() & (boxes[..., 2:] >= 0).all() & boxes.isfinite().all()):
        raise ValueError("labels need class_labels of at least 0, and finite boxes whose sides are at least 0")
    queries = ops.match_queries(logits, predicted, boxes, labels, fmt="cxcywh", **costs).cpu()
    query_count = logits.shape[2]
    queries, truths = queries.masked_fill(queries < 0, query_count).sort()
    counts = [min(len(own), query_count) for own in own_labels]
    for layer in range(len(layers)):
        yield [(queries[layer, image, :count], truths[layer, image, :count]) for image, count in enumerate(counts)]


def _compare_with_host(kind: Any, config: Any) -> None:
    """Part by part, because DETR's whole criterion would wait for the other processes of a distributed run."""
    is_rt_detr = kind is loss_rt_detr.RTDetrHungarianMatcher
    matcher = kind(config) if is_rt_detr else kind(config.class_cost, config.bbox_cost, config.giou_cost)
    costs = _costs(matcher)
    with trial():
        # Many close contests, so that a small change of the costs changes a match. Rounding changes none in float64.
        predicted, boxes = 0.3 + 0.4 * torch.rand(2, 32, 24, 4, dtype=torch.float64)
        outputs = {"logits": torch.randn(32, 24, 20, dtype=torch.float64), "pred_boxes": predicted}
        targets = [{"boxes": own[:20], "class_labels": torch.arange(20)} for own in boxes]
        try:
            ours = next(_match([outputs], targets, costs))
        except ValueError as error:
            raise UnsupportedModelError(f"fastdet cannot match with this model's costs: {error}") from error
        if matcher.class_cost or matcher.giou_cost:  # L1 alone is full of ties
            require_same(ours, matcher(outputs, targets), host="transformers", part="matching")
        first, second = torch.rand(2, 30, 2, 2).sort(2).values.flatten(2)
        ious = ops.box_iou(first, second), ops.generalized_box_iou(first, second)
        wanted = loss_detr.box_iou(first, second)[0], loss_detr.generalized_box_iou(first, second)
        require_same(ious, wanted, host="transformers", part="IoUs")
