"""Images per second of SSD300 in steady state, with real image loading: fastdet's commands and torchvision's model."""

import itertools
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader
from torchvision import io
from torchvision.models.detection import ssd, ssd300_vgg16
from torchvision.ops import box_area, box_convert
from torchvision.transforms.v2 import functional as transforms

import fastdet
from benchmarks.stopwatch import Finished
from benchmarks.test_loading import torchvision_loader
from fastdet import hardware
from fastdet.data import DetectionDataset, read_dataset

SCORE_THRESHOLD = 0.01
LEARNING_RATE = 1e-4
SIDE = 300
REPEATS = 20  # of a list of images, so that it outlasts the stopwatch


class BorrowedSources(nn.Module):
    """fastdet's backbone and neck in torchvision's SSD, which ships no ResNet, so that both train one network."""

    def __init__(self, backbone):
        super().__init__()
        model = fastdet.SSD300(1, backbone)
        self.body, self.out_channels = nn.Sequential(model.backbone, model.neck), model.neck.channels

    def forward(self, images):
        return {str(level): source for level, source in enumerate(self.body(images))}


@dataclass(frozen=True)
class Job:
    device: str
    backbone: str
    batch_size: int
    workers: int
    precision: str = "auto"

    def _torchvision_model(self, classes):
        """In its best form, which is channels-last."""
        torch.manual_seed(0)
        model = ssd300_vgg16(weights_backbone=None, num_classes=classes + 1)
        if self.backbone != "vgg16":
            model = ssd.SSD(BorrowedSources(self.backbone), model.anchor_generator, (SIDE, SIDE), classes + 1)
        torch.backends.cudnn.benchmark = True
        layout = torch.channels_last
        model.backbone.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous(memory_format=layout))
        return model.to(self.device, memory_format=layout)

    def _autocast(self):
        device = torch.device(self.device)
        return hardware.autocast(device, hardware.choose_dtype(device, self.precision))

    def _batches(self, load, keys):
        options = {"num_workers": self.workers, "pin_memory": self.device == "cuda"}
        return DataLoader(Loaded(load), self.batch_size, sampler=keys, collate_fn=stack_images, **options)

    def _images(self, batch):
        return batch.to(self.device, non_blocking=True) / 255

    def train_torchvision(self, data, watch, loader=torchvision_loader):
        split = read_dataset(data).splits["train"]
        model = self._torchvision_model(len(split.classes)).train()
        optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, momentum=0.9, weight_decay=5e-4, fused=True)
        with suppress(Finished):
            keys = itertools.cycle(range(len(split)))
            for images, boxes, labels, counts in self._batches(loader(split), keys):
                boxes, labels = (tensor.to(self.device, non_blocking=True) for tensor in (boxes, labels + 1))
                targets = [
                    {"boxes": b, "labels": n} for b, n in zip(boxes.split(counts), labels.split(counts), strict=True)
                ]
                with self._autocast():
                    loss = sum(model(self._images(images), targets).values())
                optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_value_(model.parameters(), 2)
                optimizer.step()
                watch.tick()
        return model

    def train_fastdet(self, data, watch, out):
        """The same job: every layer trains, with SGD and SSD's full augmentation."""
        settings = {"backbone": self.backbone, "batch_size": self.batch_size, "device": self.device}
        settings |= {"recipe": "paper", "learning_rate": LEARNING_RATE, "workers": self.workers}
        settings |= {"input_size": SIDE, "tile": 0, "keep_aspect": False, "precision": self.precision}
        with register_optimizer_step_post_hook(watch.tick), suppress(Finished):
            fastdet.train(data, out, pretrained=False, validate_every=1000, progress=False, **settings)

    def _torchvision_detections(self, weights, paths):
        """For each batch, the detections of its images, on the CPU."""
        state = torch.load(weights)
        model = self._torchvision_model(len(state["head.classification_head.module_list.0.bias"]) // 4 - 1)
        model.eval().load_state_dict(state)

        def load(index):
            return (transforms.resize(io.decode_image(str(paths[index]), mode="RGB"), [SIDE, SIDE]),)

        for (images,) in self._batches(load, range(len(paths))):
            with torch.inference_mode(), self._autocast():
                found = model(self._images(images))
            counts = [len(image["scores"]) for image in found]
            columns = [torch.cat([image[name] for image in found]).cpu().split(counts) for name in found[0]]
            yield [dict(zip(found[0], image, strict=True)) for image in zip(*columns, strict=True)]

    def predict_torchvision(self, weights, paths, watch):
        with suppress(Finished):
            for _ in self._torchvision_detections(weights, paths * REPEATS):
                watch.tick()

    def _options(self):
        return {
            "device": self.device,
            "precision": self.precision,
            "batch_size": self.batch_size,
            "min_score": SCORE_THRESHOLD,
        }

    def predict_fastdet(self, weights, paths, watch):
        predictor = fastdet.load(weights, **self._options())
        with suppress(Finished):
            for _ in itertools.islice(predictor.stream(paths * REPEATS), 0, None, self.batch_size):
                watch.tick()

    def evaluate_fastdet(self, weights, data):
        fastdet.evaluate(weights, data, "test", **self._options())

    def evaluate_torchvision(self, weights, data):
        """With pycocotools, as torchvision's reference scripts do."""
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval

        def rows(number, boxes, labels, **columns):
            columns |= {"bbox": box_convert(boxes, "xyxy", "xywh"), "area": box_area(boxes), "category_id": labels}
            values = zip(*(column.tolist() for column in columns.values()), strict=True)
            return [dict(zip(columns, row, strict=True), image_id=number, iscrowd=0) for row in values]

        split, truths, results = read_dataset(data).splits["test"], [], []
        found = itertools.chain(*self._torchvision_detections(weights, [record.path for record in split]))
        for number, (record, own) in enumerate(zip(split, found, strict=True)):
            scale = torch.tensor([record.width, record.height] * 2) / SIDE
            truths += rows(number, torch.tensor(record.boxes), record.labels + 1)
            results += rows(number, own["boxes"].float() * scale, own["labels"], score=own["scores"])
        coco = COCO()
        coco.dataset = {
            "info": {},
            "images": [{"id": number} for number in range(len(split))],
            "categories": [{"id": label + 1} for label in range(len(split.classes))],
            "annotations": [row | {"id": number + 1} for number, row in enumerate(truths)],
        }
        coco.createIndex()
        evaluation = COCOeval(coco, coco.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()


def borrowed_loader(split):
    """fastdet's loading in torchvision's form, to compare the rest of a step alone."""
    dataset = DetectionDataset(split, SIDE, "ssd")

    def load(index):
        image, boxes, labels = dataset[index]
        return image, boxes * SIDE, labels

    return load


class Loaded(torch.utils.data.Dataset):
    def __init__(self, load):
        self._load = load

    def __getitem__(self, index):
        return self._load(index)


def stack_images(samples):
    """Few large tensors, which cross between processes far faster than many small ones."""
    images, *targets = zip(*samples, strict=True)
    counts = [[len(boxes) for boxes in targets[0]]] if targets else []
    return torch.stack(images), *(torch.cat(column) for column in targets), *counts
