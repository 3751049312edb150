"""Each detector with seeded weights, and how its own library trains and validates it."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import torch
from torchvision.models import detection
from torchvision.ops import box_convert

from benchmarks.ops.task_aligned import DENSE, ORDINARY, truths

CLASSES, TORCHVISION_CLASSES = 80, 91
# As ORDINARY and DENSE: how many truths an image has, and their sides in pixels.
FEW, DETR_CROWD = ((4, 16), ORDINARY[1]), ((50, 200), DENSE[1])


class Detector(NamedTuple):
    """`loss` and `validate` take the model and what `inputs` made of images and padded truths."""

    build: Callable
    network: Callable  # the modules that do no box work
    inputs: Callable
    loss: Callable
    batch: int
    side: int
    rounds: int = 3
    ordinary: tuple = FEW
    crowded: tuple = DENSE
    validate: Callable | None = None
    before_validation: Callable = lambda model, inputs: None

    def example(self, images):
        """For "ordinary" or "crowded" images."""
        pixels = torch.rand(self.batch, 3, self.side, self.side)
        return self.inputs(pixels, *truths(self.batch, getattr(self, images), CLASSES, self.side, self.side))


def _unpadded(boxes, labels):
    return [(own[ids >= 0], ids[ids >= 0]) for own, ids in zip(boxes, labels, strict=True)]


def _centred(boxes, pixels):
    return box_convert(boxes / pixels.shape[-1], "xyxy", "cxcywh")


def _build_yolo(name, side):
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel

    model = DetectionModel(f"{name}.yaml", nc=CLASSES, verbose=False)
    model.args = get_cfg()
    return model


def _yolo_inputs(pixels, boxes, labels):
    is_truth = labels >= 0
    images, classes = is_truth.nonzero()[:, 0].float(), labels[is_truth][:, None].float()
    return {"img": pixels, "batch_idx": images, "cls": classes, "bboxes": _centred(boxes[is_truth], pixels)}


def _yolo(name):
    return Detector(
        partial(_build_yolo, name),
        network=lambda model: model.model,
        inputs=_yolo_inputs,
        loss=lambda model, inputs: model(inputs)[0].sum(),
        batch=16,
        side=640,
        ordinary=ORDINARY,
    )


def _imitate_training(classifiers, spread, background, model, inputs):
    """An untrained classifier gives no candidates, or millions. This one gives some thousands an image."""

    def scale(layer, _, logits):
        layer.weight *= spread / logits.std()
        if background:
            layer.bias[::TORCHVISION_CLASSES] = background
        hooks.pop(layer).remove()

    hooks = {layer: layer.register_forward_hook(scale) for layer in classifiers(model)}
    model(inputs[0])


def _torchvision(builder, network, classifiers, spread, background=None, *, batch=2, side=640):
    return Detector(
        lambda side: builder(weights_backbone=None, **{} if builder is detection.ssd300_vgg16 else {"min_size": side}),
        network=attrgetter("transform", "backbone", *network),
        inputs=lambda pixels, *padded: (
            list(pixels),
            [{"boxes": boxes, "labels": labels + 1} for boxes, labels in _unpadded(*padded)],
        ),
        loss=lambda model, inputs: sum(model(*inputs).values()),
        batch=batch,
        side=side,
        rounds=2,
        validate=lambda model, inputs: model(inputs[0]),
        before_validation=partial(_imitate_training, classifiers, spread, background),
    )


def _build_rt_detr(side):
    """With the ResNet-18 of the paper's smallest model."""
    import transformers

    widths = [64, 128, 256, 512]
    stages = {"depths": [2] * 4, "hidden_sizes": widths, "layer_type": "basic", "out_indices": [2, 3, 4]}
    config = transformers.RTDetrConfig(
        backbone_config=transformers.RTDetrResNetConfig(**stages),
        encoder_in_channels=widths[1:],
        hidden_expansion=0.5,
        decoder_layers=3,
        num_labels=CLASSES,
    )
    return transformers.RTDetrForObjectDetection(config)


def _detr_inputs(pixels, boxes, labels):
    targets = [{"boxes": own, "class_labels": ids} for own, ids in _unpadded(_centred(boxes, pixels), labels)]
    return {"pixel_values": pixels, "labels": targets}


def _detr_loss(model, inputs):
    return model(**inputs).loss


DETECTORS = {
    "YOLO11n": _yolo("yolo11n"),
    "YOLO26n": _yolo("yolo26n"),
    "SSD300": _torchvision(
        detection.ssd300_vgg16, ["head"], attrgetter("head.classification_head.module_list"), 1, 7.5, side=300
    ),
    "RetinaNet": _torchvision(
        detection.retinanet_resnet50_fpn, ["head"], lambda model: [model.head.classification_head.cls_logits], 0.5
    ),
    "Faster R-CNN": _torchvision(
        detection.fasterrcnn_resnet50_fpn,
        ["rpn.head", "roi_heads.box_roi_pool", "roi_heads.box_head", "roi_heads.box_predictor"],
        lambda model: [model.roi_heads.box_predictor.cls_score],
        1,
    ),
    "RT-DETR": Detector(
        _build_rt_detr,
        network=lambda model: [model.model],
        inputs=_detr_inputs,
        loss=_detr_loss,
        batch=2,
        side=640,
        rounds=2,
        crowded=DETR_CROWD,
        validate=_detr_loss,  # `Trainer.evaluate` computes the loss too
    ),
}
