"""Pascal VOC, and folders of its XML files."""

import math
from collections import defaultdict

import numpy as np
from lxml import etree

from fastdet.data.class_names import ClassNames, class_key
from fastdet.data.draft import OBJECT_ROW, Draft, DraftImage
from fastdet.data.files import FileTree, folder_of, name_key, progress, read_bytes, read_lines, stem
from fastdet.data.pairing import pair_by_stem, photographs
from fastdet.data.splits import standard_split

MAX_XML_BYTES = 16 << 20


def read_voc(tree: FileTree) -> Draft:
    draft = Draft("pixels from 1")
    pairs = pair_by_stem(tree, tree.files(".xml"), photographs(tree), draft)
    listed = defaultdict(list)
    for file in tree.files(".txt"):
        if folder_of(file).endswith("Main"):
            for _, line in read_lines(file):
                listed[name_key(line)].append(standard_split(stem(file)) or stem(file))
    rows = []
    for image, file in progress(sorted(pairs.items()), "Reading annotations"):
        root = etree.fromstring(read_bytes(file, MAX_XML_BYTES), etree.XMLParser(resolve_entities=False))
        split = tree.split_of(image)
        index = draft.add_image(DraftImage(image, file), *(listed[name_key(stem(image))] or ([split] if split else [])))
        for element in root.iterchildren("object"):
            box = [float(element.findtext(f"bndbox/{tag}")) for tag in ("xmin", "ymin", "xmax", "ymax")]
            label = draft.classes.label(element.findtext("name"))
            rows.append((index, box, label, element.findtext("difficult") == "1", False, math.nan, element.sourceline))
    draft.objects = np.array(rows, OBJECT_ROW)
    found = draft.classes.names
    draft.classes = ClassNames(sorted(found, key=class_key))
    draft.objects["label"] = np.array([draft.classes.label(name) for name in found], np.int64)[draft.objects["label"]]
    return draft
