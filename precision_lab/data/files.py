"""What is in a user's file."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from precision_lab.errors import InputError

_AS_TEXT, _AS_CSV, _UNPACK = "Save it as plain text", "Save it as CSV", "Unpack it, and name what it holds"
_OFFICE = {
    **dict.fromkeys([".doc", ".docx"], ("a Word document", _AS_TEXT)),
    **dict.fromkeys([".odt", ".pages", ".epub"], ("a formatted document", _AS_TEXT)),
    **dict.fromkeys([".ppt", ".pptx", ".odp"], ("a presentation", _AS_TEXT)),
    **dict.fromkeys([".xls", ".xlsx", ".xlsm", ".ods", ".numbers"], ("a spreadsheet", _AS_CSV)),
}
_ZIP, _OLE = rb"PK\x03\x04", rb"\xd0\xcf\x11\xe0"  # the containers of office files, which only a suffix tells apart
LFS_POINTER = b"version https://git-lfs"
_SIGNATURES = {
    rb"%PDF-": ("a PDF document", _AS_TEXT),
    rb"\{\\rtf": ("an RTF document", _AS_TEXT),
    _OLE: ("a Microsoft Office file", "Save it as plain text or CSV"),
    _ZIP: ("a ZIP archive or an office file", "Unpack it, or save it as plain text or CSV"),
    rb".{257}ustar(\0|  \0)": ("a tar archive", _UNPACK),
    rb"BZh\d1AY&SY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a": ("compressed, and not by gzip", _UNPACK),
    rb"ARROW1\0|\xff\xff\xff\xff": ("an Arrow file", "Save it as Parquet, as Dataset.to_parquet does"),
    rb"\x89PNG|\xff\xd8\xff": ("an image", "Name the files that hold text"),
    rb"SQLite format 3\0": ("an SQLite database", "Export the table as CSV"),
    LFS_POINTER: ("a Git LFS pointer, not the file", "Run `git lfs pull` there"),
}
# UTF-32's first, as one of them begins with one of UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def suffix_of(path: Path) -> str:
    """The suffix that tells the format, which gzip or Notepad may have put one of their own after."""
    return Path(re.sub(r"(\.txt)?(\.gz|\.gzip)?$", "", path.name.lower())).suffix


@contextmanager
def opened(path: Path) -> Iterator[io.BufferedIOBase]:
    """The file's bytes, unpacked where they are gzipped. A browser may unpack a file and keep its name."""
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError(f"{path} is a gzip file that is cut short or damaged. Fetch it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Give text= a file or a folder.") from None


def read_characters(path: Path, encoding: str) -> str:
    """Without a byte-order mark, and with every line ending in LF."""
    with opened(path) as file:
        content = file.read()
    refuse_other_kinds(path, content)
    mark = next(filter(content.startswith, _MARKS), b"")
    if mark and mark.decode(encoding, "replace") not in ("", "\ufeff"):
        raise InputError(
            f"{path} begins with the byte-order mark of {_MARKS[mark].upper()}, which contradicts "
            f"encoding={encoding}. Give encoding={_MARKS[mark]}."
        )
    way_out = "Name its encoding, as in encoding=utf-16 or encoding=cp1252"
    try:
        characters = io.TextIOWrapper(io.BytesIO(content), encoding).read()
    except UnicodeError:
        raise InputError(f"{path} is not {encoding} text. {way_out}.") from None
    if (place := characters.find("\0")) >= 0:  # UTF-16 can pass for UTF-8
        line = characters.count("\n", 0, place) + 1
        raise InputError(f"{path}, line {line} holds a NUL, so it is not {encoding} text. {way_out}, or remove NULs.")
    return characters.removeprefix("\ufeff")


def refuse_other_kinds(path: Path, start: bytes) -> None:
    """Says what a file is, where its first bytes show that no encoding would make text of it."""
    for signature, kind in _SIGNATURES.items():
        if re.match(signature, start, re.DOTALL):
            what, way_out = _OFFICE.get(suffix_of(path), kind) if signature in (_ZIP, _OLE) else kind
            raise InputError(f"{path} is {what}. {way_out}.")
