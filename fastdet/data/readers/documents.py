"""Parsing JSON and XML files, with errors that name the file, the line and the cause."""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

import msgspec
from lxml import etree

from fastdet.data.files import NOT_UTF8, read_bytes
from fastdet.data.problems import DatasetError, excerpt

Document = TypeVar("Document")

_XML_PARSER = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True)


def parse_json(file: str, limit: int, schema: type[Document], kind: str) -> Document:
    content = read_bytes(file, limit).removeprefix(codecs.BOM_UTF8)
    try:
        return msgspec.json.decode(content, type=schema, strict=False)
    except RecursionError as error:
        raise DatasetError.in_file(file, f"is nested too deeply to be {kind} JSON") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if "utf-8" in str(error).lower() or b"\0" in content[:4]:
            raise DatasetError.in_file(file, NOT_UTF8) from error
        position = re.search(r"\(byte (\d+)\)", str(error))
        line = content.count(b"\n", 0, int(position[1])) + 1 if position else None
        raise DatasetError.in_file(file, f"is broken {kind} JSON: {error}", line) from error


def parse_xml(file: str, limit: int, root_tag: str, kind: str) -> tuple[etree._Element, int]:
    """The root, and the number of blank lines before it, which XML forbids and editors leave."""
    content = read_bytes(file, limit).removeprefix(codecs.BOM_UTF8)
    document = content.lstrip()
    skipped_lines = content.count(b"\n", 0, len(content) - len(document))
    try:
        root = etree.fromstring(document, _XML_PARSER)
    except etree.XMLSyntaxError as error:
        cause = "is broken XML: " + " ".join(error.msg.rsplit(", line", 1)[0].split())
        # Older releases of libxml2 give this the code of any invalid character.
        if error.code == etree.ErrorTypes.ERR_INVALID_ENCODING or "not proper UTF-8" in cause:
            cause = NOT_UTF8
        raise DatasetError.in_file(file, cause, (error.lineno or 1) + skipped_lines) from error
    doctype = root.getroottree().docinfo.internalDTD
    if doctype is not None and (doctype.entities() or next(root.iter(etree.Entity), None) is not None):
        raise DatasetError.in_file(file, "uses XML entities, which are never expanded")
    if (found := plain_tag(root.tag)) != root_tag:
        raise DatasetError.in_file(file, f"is not {kind} XML: its root is {excerpt(found)}, not {root_tag!r}")
    return root, skipped_lines


# A tag without its namespace and case. It is cached, since it runs for every element.
plain_tag: Callable[[object], str] = lru_cache(lambda tag: str(tag).rpartition("}")[2].lower())


def is_true(flag: str) -> bool:
    return flag.lower() in ("1", "1.0", "true", "yes")
