"""The YAML file that describes a YOLO data set: its class names, and where each split's images are."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cache

from fastdet.data.class_names import load_yaml_mapping, names_by_id
from fastdet.data.files import MAX_LIST_BYTES, FileTree, folder_of, read_lines, stem
from fastdet.data.problems import DatasetError, excerpt
from fastdet.data.readers.draft import Draft
from fastdet.data.readers.references import path_parts
from fastdet.data.splits.names import exact_split, mentioned_split

_NULLS = ("", "~", "null", "none")


@dataclass(frozen=True)
class Description:
    file: str
    names: dict[int, str]
    has_keypoints: bool
    root: str
    sources: dict[str, list[str]]  # per split: folders and lists of images, as written

    @classmethod
    def read(cls, file: str) -> "Description":
        content = load_yaml_mapping(file)
        key = "classes" if "classes" in content and "names" not in content else "names"
        sources = defaultdict(list)
        for name, value in content.items():
            if split := exact_split(name):
                for source in value if isinstance(value, list) else [value]:
                    if not isinstance(source, str) or "\0" in source:
                        raise DatasetError.in_file(file, f"`{name}` must be a path or a list of paths")
                    if source.strip().lower() not in _NULLS:
                        sources[split].append(source.strip())
        root = content.get("path")
        root = root if isinstance(root, str) and "\0" not in root else ""
        return cls(file, names_by_id(content.get(key), file, key), "kpt_shape" in content, root, dict(sources))

    def splits_by_image(self, given_folder: str, draft: Draft) -> dict[str, list[str]]:
        home = folder_of(self.file)
        # `path` is often another machine's, and the sources are often relative to a project's folder.
        bases = [os.path.join(home, self.root.replace("\\", "/")), home, given_folder]
        bases.append(_resolve(self.root, [home, given_folder]) or home)
        splits = defaultdict(list)
        train = next((_resolve(source, bases) for source in self.sources.get("train", ())), None)
        for split, sources in self.sources.items():
            for source in sources:
                with draft.collecting_errors():
                    location = _resolve(source, bases) or (_beside_train(train, split) if split == "val" else None)
                    images = [] if location is None else _images_at(location, bases, draft)
                    if not images:
                        # Roboflow lists `valid` and `test` whether or not the export has them.
                        cause = f"there are no images at {excerpt(source)}, given for `{split}`"
                        draft.report(self.file, cause, fatal=split == "train")
                    for image in images:
                        splits[image].append(split)
        # Older Roboflow exports have a `test` folder that their YAML file leaves out.
        if "test" not in self.sources and (test := _beside_train(train, "test")) and label_folder(test):
            for image in FileTree(test).images:
                splits.setdefault(image, ["test"])
        return splits


def find_descriptions(tree: FileTree) -> list[str]:
    """The YAML files nearest the root that name classes. Failing those, any that cannot be read, since one might."""

    def has_usual_name(file: str) -> bool:
        return stem(file).lower() == "data"

    usable, broken = [], []
    for file in tree.files(".yaml", ".yml"):
        try:
            content = load_yaml_mapping(file)
        except DatasetError:
            broken.append(file)
            continue
        # Network configurations, which often lie beside the data, have `nc` too.
        has_count = "nc" in content and any(map(exact_split, content))
        if has_usual_name(file) or has_count or "names" in content or isinstance(content.get("classes"), list):
            usable.append(file)

    def rank(file: str) -> tuple[int, bool]:
        return file.count(os.sep), not has_usual_name(file)

    best = min(map(rank, usable), default=None)
    return [file for file in usable if rank(file) == best] or broken[:1]


def label_folder(image_folder: str) -> str | None:
    """The existing folder that has `labels` where this one last has `images`."""
    match = re.fullmatch(r"(.*[/\\])(?:jpeg)?images((?:[/\\].*)?)", image_folder, re.IGNORECASE)
    twins = (f"{match[1]}{word}{match[2]}" for word in ("labels", "Labels", "annotations") if match)
    return next(filter(os.path.isdir, twins), None)


def _resolve(reference: str, bases: list[str]) -> str | None:
    """Where a path from another machine or working folder is here: as written, or with its first parts left off."""
    parts = path_parts(reference)
    # Without the part that names the split, `../test/images` would find the `images` of another.
    last_start = max((start for start, part in enumerate(parts) if mentioned_split(part)), default=len(parts) - 1)
    tails = [os.path.join("", *parts[start:]) for start in range(max(last_start - 32, 0), last_start + 1)]
    as_written = [os.path.expanduser(reference.replace("\\", "/"))]
    # Roboflow writes `../train/images` for a folder beside the YAML file, where a neighbour's might also exist.
    inside = [os.path.join("", *parts[1:])] if parts[:1] == [".."] and mentioned_split(reference) else []
    candidates = (os.path.join(base, path) for path in (*inside, *as_written, *tails) for base in bases)
    return next((os.path.abspath(path) for path in candidates if os.path.exists(path)), None)


def _beside_train(train: str | None, split: str) -> str | None:
    """The folder that is to a split, in any spelling, what `train/images` or `images/train` is to training."""
    if not (match := re.fullmatch(r"(.*[/\\])train(?:ing)?([/\\]images|)", train or "", re.IGNORECASE)):
        return None
    names = [name for name in sorted(os.listdir(match[1])) if name.isalpha() and exact_split(name) == split]
    return next(filter(os.path.isdir, (f"{match[1]}{name}{match[2]}" for name in names)), None)


def _images_at(location: str, bases: list[str], draft: Draft) -> list[str]:
    if os.path.isdir(location):
        return FileTree(location).images

    @cache
    def resolve_folder(folder: str) -> str | None:
        return _resolve(folder, [folder_of(location), *bases])

    images = []
    for number, entry in read_lines(location, MAX_LIST_BYTES):
        folder, _, name = entry.replace("\\", "/").rpartition("/")
        image = os.path.join(resolve_folder(folder) or "", name)
        if os.path.isabs(image) and os.path.isfile(image):
            images.append(image)
        else:
            draft.report(location, f"there is no image at {entry[-200:]!r}; skipped", number)
    return images
