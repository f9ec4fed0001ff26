"""The file that `save` writes: a zip of one JSON manifest and some .npy arrays. No pickle.

The manifest holds `format`, `version`, `framework`, `source` (the lines that made the ops), and
the framework's own `content`, which `stepgate.adapters.FRAMEWORK.bundle.load` makes a frame of.
"""

import io
import json
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stepgate.agent.usercode import with_text
from stepgate_common.errors import StepgateError
from stepgate_common.frame import Array, Location
from stepgate_common.tensors.npy import load_npy, save_npy

FORMAT, VERSION = "stepgate-step", 1
MAX_MANIFEST_BYTES = 2**28
MAX_SOURCE_LINE = 1_000_000
_MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Bundle:
    """One saved step."""

    framework: str
    step: int
    content: Any
    arrays: Sequence[Array]
    source: Mapping[str, Mapping[str, str]]

    def source_lines(self, file: str) -> list[str]:
        """Return a file's lines, blank but for those that were saved."""
        saved = self.source.get(file, {})
        count = min(max(map(int, saved), default=0), MAX_SOURCE_LINE)
        return [saved.get(str(line), "") for line in range(1, count + 1)]


def write_bundle(
    framework: str, step: int, content: Any, arrays: Sequence[Array], lines: Iterable[Location]
) -> bytes:
    """Return the file. `content` is JSON, and refers to `arrays` by position."""
    source: dict[str, dict[int, str]] = {}
    for at in set(lines):
        source.setdefault(at.file, {})[at.line] = with_text(at).text
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "framework": framework,
        "step": step,
        "arrays": len(arrays),
        "source": source,
        "content": content,
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(_MANIFEST, json.dumps(manifest))
        for index, array in enumerate(arrays):
            with archive.open(f"{index}.npy", "w", force_zip64=True) as member:
                save_npy(member, array)
    return buffer.getvalue()


def read_bundle(path: str) -> Bundle:
    """Read a saved step, or raise a StepgateError that says what is wrong with the file."""
    try:
        with zipfile.ZipFile(path) as archive:
            # Nothing is compressed, so no file can unpack to more than its own size.
            if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                raise ValueError("it is compressed")
            if archive.getinfo(_MANIFEST).file_size > MAX_MANIFEST_BYTES:
                raise ValueError("its manifest is too large")
            manifest = json.loads(archive.read(_MANIFEST))
            if manifest["format"] != FORMAT:
                raise ValueError("it has another format")
            if manifest["version"] > VERSION:
                raise StepgateError(f"A newer Stepgate saved {path}. Upgrade to replay it.")
            members = (archive.read(f"{index}.npy") for index in range(manifest["arrays"]))
            arrays = [load_npy(io.BytesIO(member)) for member in members]
        framework, step = str(manifest["framework"]), int(manifest["step"])
        return Bundle(framework, step, manifest["content"], arrays, manifest["source"])
    except OSError as error:
        raise StepgateError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (zipfile.BadZipFile, zlib.error, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise damaged(path, error) from None


def damaged(path: str, error: Exception) -> StepgateError:
    return StepgateError(
        f"{path} is not a whole step saved by Stepgate ({error!s:.200}). "
        "Make one with `save` at a stop."
    )
