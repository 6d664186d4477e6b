"""Unpacks a zip archive, which is then read as a folder is."""

import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from gpuscope import _core
from gpuscope.errors import ReadError

_MOST_FILES = 65_536
_MOST_DEPTH = 32
# Checkpoints and workbooks are zip archives too.
_DOCUMENTS = {"data.pkl", "[Content_Types].xml"}
_METHODS = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED
_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError


def unpack(path: Path, name: Path, *, only_single: bool, into: Callable[[], Path]) -> Path | None:
    """The folder of an archive's files, or its one file. `None` leaves it to the core to refuse."""
    if not _is_archive(path):
        return None
    members = []
    try:
        with zipfile.ZipFile(path) as archive:
            members = [one for one in archive.infolist() if _is_content(one)]
            places = [PurePosixPath(one.filename) for one in members]
            if not members or (only_single and len(members) > 1):
                return None
            if any(place.name in _DOCUMENTS for place in places):
                return None
            if len(members) > _MOST_FILES or max(len(p.parts) for p in places) > _MOST_DEPTH:
                limits = f"{_MOST_FILES:,} files and {_MOST_DEPTH} levels of folders"
                raise ReadError(f"cannot read {name}: it is beyond the limits of {limits}")
            if any(one.compress_type not in _METHODS or one.flag_bits & 1 for one in members):
                raise ValueError("it has a password, or a method other than deflate")
            # zipfile gives no more of a file than the size that the archive states for it.
            stated = min(sum(one.file_size for one in members), 2**63)
            if cause := _core.too_expanded(path.stat().st_size, stated):
                raise ReadError(f"cannot read {name}: {cause}")
            folder = into()
            files = [Path(archive.extract(one, folder)) for one in members]
            return files[0] if len(files) == 1 else folder
    except (*_DAMAGE, OSError) as error:
        if only_single and not members:
            return None
        advice = ". Unpack it yourself, or set TMPDIR to a folder with room"
        raise ReadError(
            f"cannot read {name}: the zip archive could not be unpacked ({error})"
            + advice * isinstance(error, OSError)
        ) from None


def _is_archive(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"
    return False


def _is_content(member: zipfile.ZipInfo) -> bool:
    """macOS adds a hidden file for each real one."""
    return not (member.is_dir() or PurePosixPath(member.filename).name.startswith("."))
