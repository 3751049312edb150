"""What became of every image, label file and box under a data set's path."""

from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Tally:
    used: int
    left_out: dict[str, int]  # by reason

    @property
    def found(self) -> int:
        return self.used + sum(self.left_out.values())


class Totals(NamedTuple):
    images: Tally
    label_files: Tally
    boxes: Tally

    def to_json(self) -> dict[str, Any]:
        return {
            kind: {"found": tally.found, "used": tally.used, "left_out": dict(tally.left_out)}
            for kind, tally in self._asdict().items()
        }

    def __str__(self) -> str:
        lines = []
        for kind, tally in zip(("Images", "Label files", "Boxes"), self, strict=True):
            lines.append(f"{kind}: {tally.found:,} found, {tally.used:,} used")
            lines += [f"  {count:,} left out: {reason}" for reason, count in tally.left_out.items()]
        return "\n".join(lines)
