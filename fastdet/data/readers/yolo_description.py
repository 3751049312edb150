"""The YAML file that describes a YOLO data set: its class names, and where each split's images are."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cache

from fastdet.data.class_names import load_yaml_mapping, names_by_id
from fastdet.data.files import MAX_FOLDER_DEPTH, MAX_LIST_BYTES, FileTree, folder_of, read_lines, stem
from fastdet.data.problems import DatasetError, excerpt
from fastdet.data.readers.draft import Draft
from fastdet.data.readers.lists import images_under
from fastdet.data.readers.references import path_parts
from fastdet.data.splits.names import exact_split, mentioned_split

_NULLS = ("", "~", "null", "none")


@dataclass(frozen=True)
class Description:
    file: str
    names: dict[int, str]
    count: int  # of classes, by `nc`
    has_keypoints: bool
    root: str
    sources: dict[str, list[str]]  # per split: folders and lists of images, as written

    @classmethod
    def read(cls, file: str) -> "Description":
        content = load_yaml_mapping(file)
        sources = defaultdict(list)
        for name, value in content.items():
            for source in (value if isinstance(value, list) else [value]) if (split := exact_split(name)) else ():
                if not isinstance(source, str) or "\0" in source:
                    raise DatasetError.in_file(file, f"`{name}` must be a path or a list of paths")
                if split and source.strip().lower() not in _NULLS:
                    sources[split].append(source.strip())
        key = "names" if "names" in content else "classes"
        names = names_by_id(content[key], file, key) if content.get(key) else {}
        if not (names or re.fullmatch(r"[0-9]{0,5}", count := str(content.get("nc", "")))):
            raise DatasetError.in_file(file, "`nc` must be the number of classes, and below 100,000")
        root = root if isinstance(root := content.get("path"), str) and "\0" not in root else ""
        return cls(file, names, len(names) or int(count or 0), "kpt_shape" in content, root, dict(sources))

    def splits_by_image(self, tree: FileTree, draft: Draft) -> dict[str, list[str]]:
        """Adds the folders of the images and their labels to the tree, wherever they lie."""
        homes = [folder_of(self.file), tree.root]
        homes.insert(0, _locate(self.root, homes) or homes[0])
        located = [(split, own, _locate(own, homes)) for split, sources in self.sources.items() for own in sources]
        train = next((location for split, _, location in located if split == "train"), None)
        splits = defaultdict(list)
        for split, source, location in located:
            with draft.collecting_errors():
                location = location or (_beside_train(train, split) if split == "val" else None)
                if not (images := _images_at(location, homes, tree, draft) if location else []):
                    # Roboflow lists `valid` and `test` whether or not the export has them.
                    cause = f"there are no images at {excerpt(source)}, given for `{split}`"
                    draft.report(self.file, cause, fatal=split == "train")
                for image in images:
                    splits[image].append(split)
        # Older Roboflow exports have a `test` folder that their YAML file leaves out.
        if "test" not in self.sources and (test := _beside_train(train, "test")) and label_folder(test):
            for image in _images_at(test, homes, tree, draft):
                splits.setdefault(image, ["test"])
        for folder in set(map(folder_of, splits)):
            for own in (folder, *label_folders(folder)):
                tree.add(own)
        return {image: names for image, names in splits.items() if image not in tree.own}


def find_descriptions(tree: FileTree) -> list[str]:
    """The YAML files nearest the root that name classes. Failing those, any that cannot be read, since one might."""
    usable, broken = [], []
    for file in tree.files(".yaml", ".yml"):
        try:
            content, is_usual = load_yaml_mapping(file), stem(file).lower() == "data"
        except DatasetError:
            broken.append(file)
            continue
        # Network configurations, which often lie beside the data, have `nc` too.
        has_count = "nc" in content and any(map(exact_split, content))
        if is_usual or has_count or "names" in content or isinstance(content.get("classes"), list):
            usable.append(((file.count(os.sep), not is_usual), file))
    return [file for rank, file in usable if rank == min(usable)[0]] or broken[:1]


def label_folder(image_folder: str) -> str | None:
    """The existing folder that has `labels` where this one last has `images`."""
    match = re.fullmatch(r"(.*[/\\])(?:jpeg)?images((?:[/\\].*)?)", image_folder, re.IGNORECASE)
    twins = (f"{match[1]}{word}{match[2]}" for word in ("labels", "Labels", "annotations") if match)
    return next(filter(os.path.isdir, twins), None)


def label_folders(image_folder: str) -> list[str]:
    """That folder, or else a `labels` folder beside this one."""
    return list(filter(os.path.isdir, [label_folder(image_folder) or os.path.join(folder_of(image_folder), "labels")]))


def _locate(reference: str, homes: list[str]) -> str | None:
    """A path as written or, since it is often another machine's, the longest ending of it that exists here."""
    parts = path_parts(reference)[-MAX_FOLDER_DEPTH:]
    # The ending keeps the part that names the split, lest `../test/images` find the `images` of another.
    last_start = max((start for start, part in enumerate(parts) if mentioned_split(part)), default=len(parts) - 1)
    paths = [os.sep.join(parts[start:]) for start in range(1, last_start + 1)]
    # Roboflow writes `../train/images` for a folder beside the YAML file, where a neighbour's might also exist.
    paths.insert(
        parts[:1] == [".."] and bool(mentioned_split(reference)), os.path.expanduser(reference.replace("\\", "/"))
    )
    candidates = (os.path.join(home, path) for path in [*paths, os.sep.join(parts)] for home in homes)
    return next((os.path.abspath(path) for path in candidates if os.path.exists(path)), None)


def _beside_train(train: str | None, split: str) -> str | None:
    """The folder that is to a split, in any spelling, what `train/images` or `images/train` is to training."""
    if not (match := re.fullmatch(r"(.*[/\\])train(?:ing)?([/\\]images|)", train or "", re.IGNORECASE)):
        return None
    names = [name for name in sorted(os.listdir(match[1])) if name.isalpha() and exact_split(name) == split]
    return next(filter(os.path.isdir, (f"{match[1]}{name}{match[2]}" for name in names)), None)


def _images_at(location: str, homes: list[str], tree: FileTree, draft: Draft) -> list[str]:
    if os.path.isdir(location):
        tree.add(location)
        return images_under(location, tree.images)
    images, locate = [], cache(lambda folder: _locate(folder, [folder_of(location), *homes]))
    for number, entry in read_lines(location, MAX_LIST_BYTES):
        folder, _, name = entry.strip('"').replace("\\", "/").rpartition("/")
        if (home := locate(folder)) and os.path.isfile(image := os.path.join(home, name)):
            images.append(image)
        else:
            draft.report(location, f"there is no image at {entry[-200:]!r}; skipped", number)
    return images
