"""Small parts of messages."""


def counted(number: float, noun: str) -> str:
    """As in "1 image", "2,000 images" and "3 classes"."""
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("s") else "s")


def shortened(text: str, limit: int) -> str:
    """At most `limit` letters. The middle goes, since names that start alike differ at the end."""
    return text if len(text) <= limit else f"{text[: limit - limit // 3 - 1]}…{text[-(limit // 3) :]}"
