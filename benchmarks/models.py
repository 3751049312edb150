"""Images per second of SSD300 in steady state, with real image loading: fastdet's commands and torchvision's model."""

import itertools
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass

import timm
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader
from torchvision import io
from torchvision.models.detection import ssd, ssd300_vgg16
from torchvision.transforms.v2 import functional as transforms

import fastdet
from benchmarks.test_loading import torchvision_loader
from fastdet import hardware
from fastdet.data import read_dataset

SCORE_THRESHOLD = 0.01
LEARNING_RATE = 1e-4


class Finished(Exception):
    pass


class Stopwatch:
    """Times `measured` ticks that follow `warm_up` ticks, then raises Finished. On a GPU it also samples its load."""

    def __init__(self, device, warm_up, measured):
        self._on_gpu, self._warm_up, self._measured, self._ticks = device == "cuda", warm_up, measured, 0

    def tick(self, *_):
        self._ticks += 1
        if self._ticks not in (self._warm_up, self._warm_up + self._measured):
            return
        if self._on_gpu:
            torch.cuda.synchronize()
        if self._ticks == self._warm_up:
            query = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "-lms=100"]
            self._sampler = self._on_gpu and subprocess.Popen(query, stdout=subprocess.PIPE, text=True)
            self._started = time.perf_counter()
            return
        self.ticks_per_second = self._measured / (time.perf_counter() - self._started)
        if self._sampler:
            self._sampler.terminate()
            samples = [float(line) for line in self._sampler.communicate()[0].split()]
            self.idle_share = 1 - sum(samples) / len(samples) / 100
        raise Finished


class ResNetSources(nn.Module):
    """ResNet-18 for torchvision's SSD, which ships none: maps of 38, 19 and 10, and three of SSD's extra blocks."""

    def __init__(self):
        super().__init__()
        self.body = timm.create_model("resnet18", features_only=True, out_indices=(2, 3, 4))
        self.extras = nn.ModuleList(
            nn.Sequential(nn.Conv2d(inputs, 128, 1), nn.ReLU(True), nn.Conv2d(128, 256, 3, *geometry), nn.ReLU(True))
            for inputs, geometry in ((512, (2, 1)), (256, (1, 0)), (256, (1, 0)))
        )

    def forward(self, images):
        sources = self.body(images)
        for extra in self.extras:
            sources.append(extra(sources[-1]))
        return {str(level): source for level, source in enumerate(sources)}


@dataclass(frozen=True)
class Job:
    device: str
    backbone: str
    batch_size: int
    workers: int

    def _torchvision_model(self, classes, tuned):
        """As it comes, or `tuned`: in channels-last, to be run at fastdet's precision."""
        torch.manual_seed(0)
        model = ssd300_vgg16(weights_backbone=None, num_classes=classes + 1)
        if self.backbone != "vgg16":
            model = ssd.SSD(ResNetSources(), model.anchor_generator, (300, 300), classes + 1)
        torch.backends.cudnn.benchmark = tuned
        layout = torch.channels_last if tuned else torch.contiguous_format
        model.backbone.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous(memory_format=layout))
        return model.to(self.device, memory_format=layout)

    def _precision(self, tuned):
        device = torch.device(self.device)
        return hardware.autocast(device, hardware.choose_dtype(device) if tuned else torch.float32)

    def _batches(self, load, count):
        keys = itertools.cycle(range(count))
        options = {"num_workers": self.workers, "pin_memory": self.device == "cuda"}
        return DataLoader(Loaded(load), self.batch_size, sampler=keys, collate_fn=stack_images, **options)

    def _images(self, batch):
        return batch.to(self.device, non_blocking=True) / 255

    def train_torchvision(self, data, watch, tuned):
        split = read_dataset(data).splits["train"]
        model = self._torchvision_model(len(split.classes), tuned).train()
        optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, momentum=0.9, weight_decay=5e-4, fused=tuned)
        with suppress(Finished):
            for images, boxes, labels, counts in self._batches(torchvision_loader(split), len(split)):
                boxes, labels = (tensor.to(self.device, non_blocking=True) for tensor in (boxes, labels + 1))
                targets = [
                    {"boxes": b, "labels": n} for b, n in zip(boxes.split(counts), labels.split(counts), strict=True)
                ]
                with self._precision(tuned):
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
        with register_optimizer_step_post_hook(watch.tick), suppress(Finished):
            fastdet.train(data, out, pretrained=False, validate_every=1000, progress=False, **settings)

    def predict_torchvision(self, weights, paths, watch, tuned):
        state = torch.load(weights)
        model = self._torchvision_model(len(state["head.classification_head.module_list.0.bias"]) // 4 - 1, tuned)
        model.eval().load_state_dict(state)

        def load(index):
            return (transforms.resize(io.decode_image(str(paths[index]), mode="RGB"), [300, 300]),)

        with suppress(Finished), torch.inference_mode(), self._precision(tuned):
            for (images,) in self._batches(load, len(paths)):
                found = model(self._images(images))
                for name in found[0]:
                    torch.cat([image[name] for image in found]).cpu()
                watch.tick()

    def predict_fastdet(self, weights, paths, watch):
        predictor = fastdet.load(weights, device=self.device, batch_size=self.batch_size, min_score=SCORE_THRESHOLD)
        with suppress(Finished):
            for number, _ in enumerate(predictor.stream(list(itertools.islice(itertools.cycle(paths), 50_000)))):
                if number % self.batch_size == 0:
                    watch.tick()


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
