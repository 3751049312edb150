"""Small parts of messages."""


def counted(number: float, noun: str) -> str:
    """As in "1 image", "2,000 images" and "3 classes"."""
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("s") else "s")
