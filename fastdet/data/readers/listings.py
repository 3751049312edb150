"""Formats with one label file for many images: finding the images that a file names, and their splits."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache

import msgspec

from fastdet.data.files import FileTree, folder_of, group_by, name_key, stem
from fastdet.data.problems import MissingImage, excerpt
from fastdet.data.readers.draft import NO_SPLIT, Draft, DraftImage, split_for_the_rest
from fastdet.data.readers.references import ImageIndex, path_parts
from fastdet.data.splits.folders import FolderSplits
from fastdet.data.splits.names import ROLE_WORDS, mentioned_split, sibling_splits, split_rank, with_further_training

Id = int | str


class ListedImage(msgspec.Struct, gc=False):
    id: Id | None
    file_name: str
    width: float | None = None
    height: float | None = None


@dataclass
class Listing:
    """The images that a label file names. `add_listings` fills in the rest."""

    file: str
    images: list[ListedImage]
    subset: str | None = None  # the split, where the file's content declares one
    split: str | None = None
    positions: list[int] = field(default_factory=list)  # each image's place in the draft, negative if it has none
    splits: set[str] = field(default_factory=set)  # of the images


def add_listings(listings: Sequence[Listing], tree: FileTree, draft: Draft) -> None:
    """Add the images, those that train first. One that an earlier file described only joins the later one's split."""
    _name_splits(listings, tree.root)
    listings = sorted(listings, key=lambda listing: split_rank(listing.split))
    located = list(_locate(listings, tree, draft))
    found = [(listing.split, path) for listing, paths in zip(listings, located, strict=True) for path in paths if path]
    folders = FolderSplits(tree.root, (path for _, path in found))
    by_folder = folders.splits_of(path for split, path in found if not split)
    rest = split_for_the_rest({name for split, path in found if (name := split or by_folder[path])})
    described: dict[str, int] = {}
    for listing, paths in zip(listings, located, strict=True):
        names: dict[str, str] = {}
        repeated = 0
        for image, path in zip(listing.images, paths, strict=True):
            own_split = listing.split or by_folder.get(path or "")
            if path is None:
                position = draft.no_image("its image is missing")
            elif path in names:
                position = described[path]
                both = f"{excerpt(names[path])} and {excerpt(image.file_name)}"
                if names[path] == image.file_name:
                    draft.report(listing.file, f"lists {path} more than once; its boxes are merged")
                else:
                    draft.report(listing.file, f"only one of its images {both} is here: {path}", fatal=True)
            elif path in described:
                position, repeated = draft.no_image("an earlier file describes its image"), repeated + 1
                if own_split:
                    draft.members[own_split].append(described[path])
            elif split := own_split or rest:
                entry = DraftImage(path, listing.file, (image.width or 0, image.height or 0), image.id)
                position = described[path] = draft.add_image(entry, [split])
                names[path] = image.file_name
            else:
                position = draft.no_image(f"its image {NO_SPLIT}")
                draft.leave_out([path], NO_SPLIT)
            listing.positions.append(position)
        listing.splits = {name for path in paths if path and (name := listing.split or by_folder[path] or rest)}
        if repeated:
            draft.report(listing.file, f"{repeated:,} of its images are in an earlier file too, whose boxes they keep")


def _name_splits(listings: Sequence[Listing], root: str) -> None:
    files = {listing.file for listing in listings}
    folders, stems = FolderSplits(root, files), set(map(stem, files))
    named = with_further_training(sibling_splits(stems)[0], stems)
    for listing in listings:
        name, around = stem(listing.file), folders.around(listing.file)
        own = listing.subset or (mentioned_split(name) if len(files) == 1 else named.get(name))
        # CVAT names every export after its task's subset, so beside other splits' folders the folder knows better.
        listing.split = around.name if around.is_sure else own
    by_folder = folders.splits_of(listing.file for listing in listings if not listing.split)
    for listing in listings:
        subset = re.fullmatch(r"instances_(.*?\D)\d*", stem(listing.file))
        listing.split = listing.split or by_folder[listing.file] or (subset[1] if subset else None)


def _locate(listings: Sequence[Listing], tree: FileTree, draft: Draft) -> Iterator[list[str | None]]:
    """Each listing's images on disk. Splits often number theirs alike, so another's namesake is no stand-in."""
    present, by_name = set(tree.images), group_by(lambda image: image.rpartition(os.sep)[2], tree.images)
    index, folders = cache(lambda: ImageIndex(tree.images)), FolderSplits(tree.root, tree.images)
    split_at = cache(lambda folder: folders.around(folder + os.sep).name)

    def candidates(home: str, name: str) -> list[str]:
        if (beside := home + os.sep + name) in present:
            return [beside]
        if found := by_name.get(name) or index().find(name):
            return found
        return [os.path.abspath(outside)] if os.path.isfile(outside := os.path.join(home, name)) else []

    matches = [[candidates(folder_of(own.file), image.file_name) for image in own.images] for own in listings]
    at_home = [
        {path for found in own for path in found if listing.split and split_at(folder_of(path)) == listing.split}
        for listing, own in zip(listings, matches, strict=True)
    ]
    claimed = set().union(*at_home)
    for listing, own, home in zip(listings, matches, at_home, strict=True):
        if home:
            own = [[path for path in found if path in home or not split_at(folder_of(path))] for found in own]
        elif claimed and listing.split in ("train", "val", "test"):
            own = [[path for path in found if path not in claimed] for found in own]
        yield list(_choose(listing, own, home, tree.root, draft))


def _choose(
    listing: Listing, matches: list[list[str]], home: set[str], root: str, draft: Draft
) -> Iterator[str | None]:
    @cache
    def closeness(folder: str) -> tuple[int, ...]:
        name = name_key(os.path.basename(folder))
        is_named = name_key(listing.subset or stem(listing.file)).endswith(name)
        # Masks and previews repeat the images' names in folders of their own.
        is_usual = name == "data" or bool(ROLE_WORDS.fullmatch(name))
        return is_named, len(os.path.commonpath([folder, listing.file])), is_usual

    is_ambiguous = any(len(found) > 1 for found in matches)
    # A file's names start from one folder, so the folder from which most of them lead to an image wins a tie.
    starts = [
        {path: path.rsplit(os.sep, len(path_parts(image.file_name)))[0] for path in found}
        for image, found in zip(listing.images, matches, strict=True)
        if is_ambiguous
    ]
    votes = Counter(start for own in starts for start in own.values())
    for number, (image, found) in enumerate(zip(listing.images, matches, strict=True)):
        if len(found) > 1:
            ranks = {path: (path in home, closeness(folder_of(path)), votes[starts[number][path]]) for path in found}
            ranked = group_by(ranks.__getitem__, found)
            if len(best := ranked[max(ranked)]) > 1:
                draft.report(listing.file, f"{excerpt(image.file_name)} could be {best[0]} or {best[1]}", fatal=True)
            yield best[0]
        else:
            yield found[0] if found else None
    missing = [image.file_name for image, found in zip(listing.images, matches, strict=True) if not found]
    if missing and len(missing) == len(matches):
        # COCO ships the annotations of all splits together, and users fetch the images of some.
        draft.report(listing.file, f"none of its images, such as {excerpt(missing[0])}, is under {root}; skipped")
    else:
        for name in missing:
            cause = f"its image {name[-200:]!r} is not under {root}"
            draft.problems.append(MissingImage(listing.file, cause, fatal=True))
