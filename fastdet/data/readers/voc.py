"""Pascal VOC, and folders of its XML files."""

from __future__ import annotations

import codecs
from contextlib import suppress

import numpy as np
from lxml import etree

from fastdet.data.class_names import ClassNames, class_key
from fastdet.data.files import MAX_ANNOTATION_BYTES, FileTree, progress, read_bytes
from fastdet.data.problems import DatasetError, excerpt
from fastdet.data.readers.draft import Draft, DraftImage
from fastdet.data.readers.lists import assign_splits, find_split_lists
from fastdet.data.readers.pairing import pair_by_stem, without_masks

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read_voc(tree: FileTree) -> Draft:
    draft = Draft("voc")
    pairs, unannotated = pair_by_stem(tree.files(".xml"), without_masks(tree.images), draft)
    # Tools write no XML for an image that nobody has looked at, so it cannot pass for background.
    draft.report_skipped(unannotated, "has no XML file")
    parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True)
    splits_by_image = assign_splits(tree, find_split_lists(tree), pairs, draft)
    for image, splits in progress(splits_by_image.items(), "Reading annotations"):
        file, root, skipped_lines = pairs[image], None, 0
        with draft.collecting_errors():
            root, skipped_lines = _parse(file, parser)
        index = draft.add_image(DraftImage(image, file, _declared_size(root)), splits)
        for element in () if root is None else root.iter("{*}object", "{*}Object"):
            if not len(element) and not (element.text or "").strip():
                continue  # Some tools mark an image without objects by `<object/>`.
            line = (element.sourceline or 0) + skipped_lines
            try:
                name, box, difficult = _read_object(element)
                draft.add_object(index, box, draft.classes.label(name), line, difficult)
            except ValueError as error:
                draft.report(file, str(error), line, fatal=True)
    _sort_classes(draft)
    return draft


def _parse(file: str, parser: etree.XMLParser) -> tuple[etree._Element, int]:
    """The root, and the number of blank lines before it, which XML forbids and editors leave."""
    content = read_bytes(file, MAX_ANNOTATION_BYTES).removeprefix(codecs.BOM_UTF8)
    document = content.lstrip()
    skipped_lines = content.count(b"\n", 0, len(content) - len(document))
    try:
        root = etree.fromstring(document, parser)
    except etree.XMLSyntaxError as error:
        cause = " ".join(error.msg.rsplit(", line", 1)[0].split())
        raise DatasetError.in_file(file, f"is broken XML: {cause}", (error.lineno or 1) + skipped_lines) from error
    doctype = root.getroottree().docinfo.internalDTD
    if doctype is not None and (doctype.entities() or next(root.iter(etree.Entity), None) is not None):
        raise DatasetError.in_file(file, "uses XML entities, which are never expanded")
    if _tag(root) != "annotation":
        raise DatasetError.in_file(file, f"is not Pascal VOC XML: its root is {excerpt(_tag(root))}, not 'annotation'")
    return root, skipped_lines


def _tag(element: etree._Element) -> str:
    return str(element.tag).rpartition("}")[2].lower()


def _children(element: etree._Element | None) -> dict[str, etree._Element]:
    """Direct children only: a `part` has a name and a box of its own."""
    return {} if element is None else {_tag(child): child for child in element}


def _text(children: dict[str, etree._Element], tag: str) -> str:
    return (children[tag].text or "").strip() if tag in children else ""


def _declared_size(root: etree._Element | None) -> tuple[float, float]:
    size = _children(_children(root).get("size"))
    with suppress(ValueError):
        return float(_text(size, "width")), float(_text(size, "height"))
    return 0, 0


def _read_object(element: etree._Element) -> tuple[str, list[float], bool]:
    children = _children(element)
    if not (name := _text(children, "name")):
        raise ValueError("an object has no <name>")
    if "bndbox" not in children:
        raise ValueError(f"the object {excerpt(name)} has no <bndbox>")
    if sum(1 for _ in element.iterchildren("{*}bndbox")) > 1:
        raise ValueError(f"the object {excerpt(name)} has more than one <bndbox>")
    corners, box = _children(children["bndbox"]), []
    for tag in _CORNERS:
        try:
            box.append(float(_text(corners, tag)))
        except ValueError:
            found = excerpt(_text(corners, tag)) if tag in corners else "missing"
            raise ValueError(f"<{tag}> of the object {excerpt(name)} must be a number, but is {found}") from None
    return name, box, _text(children, "difficult").lower() in ("1", "1.0", "true", "yes")


def _sort_classes(draft: Draft) -> None:
    """VOC declares no class list, and the order of first appearance would change with the files' names."""
    found = draft.classes.names
    draft.classes = ClassNames(sorted(found, key=class_key))
    labels = draft.objects["label"]
    labels[:] = np.array([draft.classes.label(name) for name in found])[labels.astype(np.int64)]
