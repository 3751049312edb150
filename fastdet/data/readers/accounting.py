"""Accounting for every image, label file and box: each is used, or counted with the reason why not."""

import os
import re
from collections import Counter
from collections.abc import Mapping

from fastdet.data.files import OTHER_PICTURE_SUFFIXES, folder_of, group_by
from fastdet.data.own_files import PRELABELS_NOTE
from fastdet.data.readers.formats import Source
from fastdet.data.records import Split
from fastdet.data.totals import Tally, Totals

_NAMES_PER_FOLDER = 5
_MASK_FOLDERS = re.compile(r"[/\\]segmentation(class|object)[/\\]", re.IGNORECASE)  # of Pascal VOC and CVAT


def account(source: Source, records: Split, boxes_left_out: Mapping[str, int]) -> Totals:
    """Also names, among the draft's problems, what is left out and might be missed."""
    draft, tree = source.draft, source.tree
    images = {image.path for image, width in zip(draft.images, records.widths.tolist(), strict=True) if width}
    files = {image.label_file for image in draft.images if image.label_file}
    # These reasons need no warning, or have had an error.
    quiet = dict.fromkeys(tree.own, "was drawn by fastdet")
    quiet |= {image.path: "cannot be read" for image in draft.images if image.path not in images}
    quiet_files = dict.fromkeys(source.label_files.get(draft.format, ()), "adds no image")
    for name, others in source.label_files.items():
        if name != draft.format:
            quiet_files = dict.fromkeys(others, f"is in the {name} format") | quiet_files
            draft.report(tree.root, f"also has {name} label files, such as {others[0]}; --format {name} reads those")
    for folder in tree.prelabels:
        draft.report(folder, f"holds a model's pre-labels; skipped until you correct them and delete {PRELABELS_NOTE}")
    unused = [path for path in tree.images if path not in images and path not in quiet] if source.is_whole else []
    quiet |= dict.fromkeys(filter(_MASK_FOLDERS.search, unused), "is a segmentation mask")
    draft.leave_out((path for path in unused if path not in quiet), "has no labels")
    draft.leave_out(tree.files(*OTHER_PICTURE_SUFFIXES), "is in an image format that cannot be read")

    named = {path: reason for path, reason in draft.left_out.items() if path not in images and path not in files}
    for (folder, reason), paths in group_by(lambda path: (folder_of(path), named[path]), sorted(named)).items():
        if len(paths) > _NAMES_PER_FOLDER:
            names = ", ".join(map(os.path.basename, paths[:_NAMES_PER_FOLDER]))
            paths, reason = [folder], f"each of {len(paths):,} files ({names}, ...) {reason}"
        for path in paths:
            draft.report(path, f"{reason}; skipped")
    return Totals(
        Tally(
            len(images),
            Counter(why for path, why in (quiet | named).items() if path not in quiet_files and path not in images),
        ),
        Tally(len(files), Counter(named.get(file, why) for file, why in quiet_files.items() if file not in files)),
        Tally(len(records.boxes), {reason: count for reason, count in boxes_left_out.items() if count}),
    )
