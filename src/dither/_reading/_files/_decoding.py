"""From the bytes of a text file to its lines."""

import codecs
import io
import itertools
import re
from collections.abc import Iterator
from typing import BinaryIO

import chardet
from chardet.registry import lookup_encoding

from dither._reading._names import quoted
from dither.errors import FileError, InputError

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# The usual ones of exports. Western names pass for Baltic, Big5, Mac Roman or cp850, so those are left out.
_LEGACY = (
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp874"),
    *("cp932", "euc_jp", "cp949", "gb18030", "iso8859-2", "koi8-r", "cp866"),
)


def find_encoding(file: BinaryIO, name: str, trained: str | None) -> str:
    """After a model was `trained` on a legacy encoding, its files are in that one or in Unicode."""
    content = file.read()
    file.seek(0)
    legacy = [trained] if trained and lookup_encoding(trained) else _LEGACY
    encoding = chardet.detect(
        content,
        max_bytes=len(content) + 1,
        include_encodings=[*_UNICODE, *legacy],
        compat_names=False,
        no_match_encoding=None,
    )["encoding"]
    if encoding is None:
        raise FileError(
            f"{name} is not a table: it is neither a workbook, nor Parquet, nor text in a likely encoding. "
            "If it is text, give its --encoding."
        )
    return encoding


def checked_encoding(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError) as error:
        raise InputError(
            f"--encoding {quoted(encoding)} is not known. Use a name such as utf-8 or windows-1250."
        ) from error
    return codecs.lookup(encoding).name


def is_unicode(encoding: str) -> bool:
    return encoding == "ascii" or encoding.startswith("utf")


def encoding_name(encoding: str) -> str:
    if encoding in ("ascii", "utf-8-sig"):
        return "UTF-8"
    return re.sub(r"^CP(?=125)", "Windows-", encoding.upper())


def decoded_lines(file: BinaryIO, name: str, encoding: str) -> Iterator[str]:
    try:
        with io.TextIOWrapper(file, encoding) as text:
            yield from itertools.chain([text.readline().removeprefix("\ufeff")], text)
    except UnicodeError as error:
        raise FileError(
            f"{name} is not all {encoding_name(encoding)} text ({error}). Give the right --encoding, or save "
            "it again as UTF-8."
        ) from error
