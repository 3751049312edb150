"""Finding and parsing COCO JSON files."""

import codecs
import re
from dataclasses import dataclass

import msgspec

from fastdet.data.files import FileTree, group_by_folder, read_bytes, stem
from fastdet.data.readers.draft import Draft
from fastdet.data.readers.pairing import loose_stem
from fastdet.data.splits.names import mentioned_split

MAX_JSON_BYTES = 2 << 30

Id = int | str

_OTHER_TASKS = ("captions", "image_info", "labels_", "panoptic", "person_keypoints", "stuff")


# Fields that are not declared, above all `segmentation`, are skipped without being built.
class CocoImage(msgspec.Struct, gc=False):
    id: Id
    file_name: str
    width: float | None = None
    height: float | None = None


class CocoAnnotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[float, float, float, float]
    area: float | None = None
    iscrowd: bool | None = None
    ignore: bool | None = None


class CocoCategory(msgspec.Struct):
    id: Id
    name: str | int
    supercategory: str | int | None = None


class _Document(msgspec.Struct):
    images: list[CocoImage] | None = None
    annotations: list[CocoAnnotation] | None = None
    categories: list[CocoCategory] | None = None


@dataclass
class CocoFile:
    path: str
    split: str | None
    images: list[CocoImage]
    annotations: list[CocoAnnotation]
    categories: list[CocoCategory]


def find_coco_files(tree: FileTree) -> list[str]:
    """The JSON files that may hold boxes: not one per image, nor the captions and keypoints beside `instances_*`."""
    files = []
    for siblings in group_by_folder(tree.files(".json")).values():
        has_instances = any(stem(file).startswith("instances") for file in siblings)
        files += [file for file in siblings if not (has_instances and stem(file).startswith(_OTHER_TASKS))]
    image_stems = set(map(loose_stem, tree.images)) if len(files) > 1 else set()
    return [file for file in files if loose_stem(file) not in image_stems]


def parse_coco_file(path: str, tree: FileTree, draft: Draft) -> CocoFile | None:
    """The file's content, or None with a problem in the draft. JSON of another kind is no error."""
    subset = re.fullmatch(r"instances_(.*?\D)\d*", stem(path))
    # CVAT names every export after its task's subset, so beside other splits' folders the folder knows better.
    named = tree.sure_split_of(path) or mentioned_split(stem(path)) or tree.split_of(path)
    split = named or (subset[1] if subset else None)
    content = read_bytes(path, MAX_JSON_BYTES).removeprefix(codecs.BOM_UTF8)
    try:
        document = msgspec.json.decode(content, type=_Document, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        if not _is_other_json(error, split):
            meant = split is not None or b'"annotations"' in content or b'"images"' in content
            draft.report(path, *_describe(error, content), fatal=meant)
            return None
        document = _Document()
    if document.images is None or document.annotations is None:
        draft.report(path, "is not COCO JSON with `images` and `annotations`; skipped")
        return None
    return CocoFile(path, split, document.images, document.annotations, document.categories or [])


def _is_other_json(error: Exception, split: str | None) -> bool:
    """Whether sound JSON is no object, or one such as `{"images": 120}` that is not a split's file."""
    if not isinstance(error, msgspec.ValidationError):
        return False
    place = re.search(r"at `\$(.*)`$", str(error))
    return place is None or (split is None and place[1] in (".images", ".annotations"))


def _describe(error: Exception, content: bytes) -> tuple[str, int | None]:
    if isinstance(error, UnicodeDecodeError) or b"\0" in content[:4]:
        return "is not UTF-8 text; save it as UTF-8", None
    if isinstance(error, RecursionError):
        return "is nested too deeply to be COCO JSON", None
    position = re.search(r"\(byte (\d+)\)", str(error))
    return f"is broken COCO JSON: {error}", content.count(b"\n", 0, int(position[1])) + 1 if position else None
