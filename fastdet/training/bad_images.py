"""Images that turn out to be unreadable during a run. A few must not cost the run; many are a deeper fault."""

import json
import math
from collections.abc import Mapping

from fastdet.data.reading import UNREADABLE_SHARE
from fastdet.errors import FastdetError
from fastdet.training.distributed import ProcessGroup
from fastdet.training.reporter import Reporter

_LISTED = 10


class TooManyBadImagesError(FastdetError):
    """The run can be resumed once they are mended."""


def most_bad_images(images: int) -> int:
    """How many of a split's images may be left out: 1%, or in a small one up to 5, but no more than a tenth."""
    return min(max(int(UNREADABLE_SHARE * images), 5), math.ceil(images / 10))


class BadImages:
    """Those of one split. `messages` has the cause for each one's position, the same in every process."""

    def __init__(self, split_name: str, images: int, group: ProcessGroup, reporter: Reporter) -> None:
        self._split_name, self._images, self._group, self._reporter = split_name, images, group, reporter
        self.messages: dict[int, str] = {}

    def add(self, found: Mapping[int, str]) -> None:
        """Name the new ones among those that each process found, and raise if there are too many. All must call it."""
        new = [(index, message) for index, message in found.items() if index not in self.messages]
        for text in self._group.gather(json.dumps(new) if new else ""):
            for index, message in json.loads(text or "[]"):
                if index not in self.messages:
                    self.messages[index] = message
                    self._reporter.warn(f"Left out of {self._split_name}: {message}")
        if len(self.messages) > min(most_bad_images(self._images), self._images - 1):
            listed = "".join(f"\n  {message}" for message in list(self.messages.values())[:_LISTED])
            raise TooManyBadImagesError(
                f"At least {len(self.messages):,} of the {self._images:,} {self._split_name} images cannot be read, "
                f"which is too many to leave out. Replace or remove them, and add --resume. They include:{listed}"
            )
