"""The criterion. It stays Ultralytics' object, with its settings and YOLO26's schedule, and only changes class."""

import copy
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from ultralytics.utils import loss as host
from ultralytics.utils.tal import TaskAlignedAssigner, make_anchors

from fastdet import ops
from fastdet.adapters.checks import UnsupportedModelError, known_interface, require_same, trial

Batch = dict[str, Tensor]
# YOLO26's pair of losses came with 8.4.
TWO_HEADED = getattr(host, "E2ELoss", None)


class FusedLoss(host.v8DetectionLoss):
    # Which of `_enlargements` this release follows.
    enlargement: int

    def __call__(self, preds: Any, batch: Batch) -> Any:
        return self.loss(preds[1] if isinstance(preds, tuple) else preds, batch)

    def loss(self, preds: Any, batch: Batch) -> Any:
        _require_stock_parts(self)
        outputs = preds if isinstance(preds, dict) else _joined(self, preds)
        distances, logits, levels = outputs["boxes"], outputs["scores"], outputs["feats"]
        cells, strides = make_anchors(levels, self.stride)
        height, width = (side * float(self.stride[0]) for side in levels[0].shape[2:])
        rows = torch.column_stack([batch["batch_idx"], batch["cls"], batch["bboxes"]]).to(self.device)
        truths = self.preprocess(rows, len(logits), torch.tensor([width, height] * 2, device=self.device))
        boxes = truths[..., 1:]
        labels = truths[..., 0].long().where(boxes.sum(2) > 0, -1)

        assigner, class_weights = self.assigner, getattr(self, "class_weights", None)
        second_top_k = getattr(assigner, "topk2", assigner.topk)
        min_side, enlarge_below = _enlargements(assigner)[self.enlargement]
        terms = ops.task_aligned_loss(
            distances.mT,
            logits.mT,
            cells * strides,
            strides[:, 0],
            boxes,
            labels,
            class_weights=None if class_weights is None else class_weights.flatten(),
            image_size=(height, width),
            top_k=assigner.topk,
            second_top_k=None if second_top_k == assigner.topk else second_top_k,
            alpha=assigner.alpha,
            beta=assigner.beta,
            min_side=min_side,
            enlarge_below=enlarge_below,
            eps=assigner.eps,
        )
        gains = self.hyp.box, self.hyp.cls, self.hyp.dfl
        losses = torch.stack([gain * term for gain, term in zip(gains, terms, strict=True)]).float()
        names = getattr(self, "loss_names", None)
        return losses * len(logits), dict(zip(names, losses.detach(), strict=True)) if names else losses.detach()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def accelerate(criterion: Any) -> None:
    heads = [head for head in _heads(criterion) if type(head) is not FusedLoss]
    enlargements = [_find_enlargement(head) for head in heads]
    for head, enlargement in zip(heads, enlargements, strict=True):
        head.__class__, head.enlargement = FusedLoss, enlargement


def restore(criterion: Any) -> None:
    for head in _heads(criterion):
        if type(head) is FusedLoss:
            del head.enlargement
            head.__class__ = host.v8DetectionLoss


def restored_copy(criterion: Any) -> Any:
    twin = copy.copy(criterion)
    if type(twin) is TWO_HEADED:
        twin.one2many, twin.one2one = map(copy.copy, _heads(twin))
    restore(twin)
    return twin


def _heads(criterion: Any) -> list[Any]:
    return [criterion.one2many, criterion.one2one] if type(criterion) is TWO_HEADED else [criterion]


def _joined(head: Any, levels: list[Tensor]) -> dict[str, Any]:
    """A head's outputs as they are since 8.4, from the one map for each level that it gave before."""
    channels = torch.cat([level.flatten(2) for level in levels], 2)
    distances, logits = channels.split_with_sizes([4 * head.reg_max, head.nc], 1)
    return {"boxes": distances, "scores": logits, "feats": levels}


def _enlargements(assigner: Any) -> list[tuple[float, float]]:
    """The rules for tiny truths that releases have had, newest first, as `min_side` and `enlarge_below`."""
    if not hasattr(assigner, "stride"):
        return [(0, 0)]
    side = assigner.stride_val if hasattr(assigner, "stride_val") else assigner.stride[1]
    return [(side, side), (side, assigner.stride[0])]


def _require_stock(part: object, *classes: type) -> None:
    name = type(part).__name__
    if type(part) not in classes:
        raise UnsupportedModelError(f"this model's loss has a {name} where fastdet knows only {classes[0].__name__}")
    for attribute in vars(part):
        if callable(getattr(type(part), attribute, None)):
            raise UnsupportedModelError(f"this model's loss overrides {name}.{attribute}, which fastdet would replace")


def _require_stock_parts(head: Any) -> None:
    """Cheap enough for every step, since callbacks often swap these parts once training has begun."""
    _require_stock(head, host.v8DetectionLoss, FusedLoss)
    _require_stock(head.assigner, TaskAlignedAssigner)
    _require_stock(head.bce, nn.BCEWithLogitsLoss)
    _require_stock(head.bbox_loss, host.BboxLoss)
    if head.reg_max > 1:
        _require_stock(head.bbox_loss.dfl_loss, host.DFLoss)
    if head.bce.weight is not None or head.bce.pos_weight is not None:
        raise UnsupportedModelError(
            "this model's loss has a BCEWithLogitsLoss with weights, which fastdet would ignore"
        )


def _find_enlargement(head: Any) -> int:
    """Try ours against a copy of the criterion under each rule, and refuse if none gives its loss and gradients."""
    _require_stock_parts(head)
    with known_interface("ultralytics", "loss"), trial():
        theirs = _trial_copy(head)
        inputs = _trial_inputs(theirs)
        wanted = _losses_and_gradients(theirs, *inputs)
        ours = copy.copy(theirs)
        ours.__class__ = FusedLoss
        for enlargement in range(len(_enlargements(ours.assigner))):
            ours.enlargement = enlargement
            try:
                require_same(_losses_and_gradients(ours, *inputs), wanted, host="ultralytics", part="loss")
            except UnsupportedModelError as error:
                refusal = error
            else:
                return enlargement
    raise refusal


def _trial_copy(head: Any) -> Any:
    """On the CPU, with a few classes, and with gains and weights that hide no term."""
    twin = copy.copy(head)
    vars(twin).update({name: part.cpu().clone() for name, part in vars(head).items() if torch.is_tensor(part)})
    twin.device, twin.hyp = torch.device("cpu"), SimpleNamespace(box=7.0, cls=2.0, dfl=3.0)
    twin.assigner = copy.copy(head.assigner)
    twin.nc = twin.assigner.num_classes = 8
    twin.no = 4 * twin.reg_max + twin.nc
    if hasattr(twin, "class_weights"):
        twin.class_weights = 0.5 + torch.rand(1, 1, twin.nc)
    return twin


def _trial_inputs(head: Any) -> tuple[list[Tensor], Batch]:
    """Outputs for three images: one with contested points and tiny truths, one with a huge truth, and one empty."""
    strides, bins = head.stride.int().tolist(), head.reg_max
    height = max(16 * strides[0], strides[-1])
    levels = []
    for stride in strides:
        grid = height // stride, 2 * height // stride
        # Predictions shrink from left to right, as the truths do.
        sides = torch.linspace(2.5, 0.2, grid[1]) + torch.rand(3, 4, 1, *grid)
        distances = sides if bins == 1 else -2 * (torch.arange(bins)[:, None, None] - sides).abs()
        # Scores that differ enough for a truth to pass over points that it overlaps best.
        logits = 8 * torch.randn(3, head.nc, *grid) - 2
        levels.append(torch.cat([distances.flatten(1, 2), logits], 1).requires_grad_())

    # In finest cells. Tiny truths stand apart: the host fills their picks with ties, which would decide contests.
    contested = torch.cat([4 + torch.rand(24, 2) * torch.tensor([5, 8]), 5 + torch.rand(24, 2)], 1)
    places = torch.cartesian_prod(torch.arange(16.0, 31, 4), torch.arange(2.0, 15, 4))
    sizes = torch.cartesian_prod(*[torch.tensor([0.6, 0.9, 1.3, 2.2])] * 2)
    tiny = torch.cat([places + 0.3, sizes], 1)
    boxes = torch.cat([contested, tiny, torch.tensor([[16.1, 8.1, 31, 5]])])
    images = (torch.arange(len(boxes)) == len(boxes) - 1).float()
    image_size = torch.tensor([2, 1, 2, 1]) * height / strides[0]
    classes = torch.randint(head.nc, (len(boxes), 1)).float()
    return levels, {"batch_idx": images, "cls": classes, "bboxes": boxes / image_size}


def _losses_and_gradients(head: Any, levels: list[Tensor], batch: Batch) -> list[Any]:
    results = []
    # A truth that keeps only its best point would look the same under every rule for tiny truths.
    for counts in ({}, {"topk": 10, "topk2": 10}):
        variant = copy.copy(head)
        variant.assigner = copy.copy(head.assigner)
        vars(variant.assigner).update({name: counts[name] for name in counts if hasattr(head.assigner, name)})
        losses, items = variant(_joined(head, levels) if hasattr(head, "parse_output") else levels, batch)
        results.append((losses, items, torch.autograd.grad(losses.sum(), levels)))
    return results
