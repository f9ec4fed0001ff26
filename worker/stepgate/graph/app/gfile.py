"""`tf.gfile`, for local files."""

import contextlib
import glob
import os
import shutil
from collections.abc import Iterator
from typing import IO, Any

from stepgate.graph.base import errors

StrPath = str | os.PathLike[str]
_ERRORS: dict[type[OSError], type[errors.OpError]] = {
    FileNotFoundError: errors.NotFoundError,
    FileExistsError: errors.AlreadyExistsError,
    PermissionError: errors.PermissionDeniedError,
}


@contextlib.contextmanager
def _local(path: StrPath) -> Iterator[None]:
    """Refuse a remote path, and raise TensorFlow's errors for the system's."""
    if "://" in os.fsdecode(path):
        raise errors.UnimplementedError.of(f"tf.gfile handles local files only, not {path}.")
    try:
        yield
    except OSError as error:
        kind = _ERRORS.get(type(error), errors.FailedPreconditionError)
        raise kind.of(f"{error.filename or path}; {error.strerror}") from None


def GFile(name: StrPath, mode: str = "r") -> IO[Any]:
    with _local(name):
        return open(name, mode, encoding=None if "b" in mode else "utf-8")


def Exists(filename: StrPath) -> bool:
    with _local(filename):
        return os.path.exists(filename)


def IsDirectory(dirname: StrPath) -> bool:
    return Exists(dirname) and os.path.isdir(dirname)


def MakeDirs(dirname: StrPath) -> None:
    with _local(dirname):
        os.makedirs(dirname, exist_ok=True)


def MkDir(dirname: StrPath) -> None:
    with _local(dirname), contextlib.suppress(FileExistsError):
        os.mkdir(dirname)


def Remove(filename: StrPath) -> None:
    with _local(filename):
        os.remove(filename)


def DeleteRecursively(dirname: StrPath) -> None:
    with _local(dirname):
        shutil.rmtree(dirname)


def ListDirectory(dirname: StrPath) -> list[str]:
    with _local(dirname):
        return os.listdir(dirname)


def Glob(filename: StrPath) -> list[str]:
    with _local(filename):
        return sorted(glob.glob(os.fspath(filename)))


def _check_free(path: StrPath, overwrite: bool) -> None:
    if Exists(path) and not overwrite:
        raise errors.AlreadyExistsError.of(f"{path} already exists; pass overwrite=True.")


def Copy(oldpath: StrPath, newpath: StrPath, overwrite: bool = False) -> None:
    _check_free(newpath, overwrite)
    with _local(oldpath):
        shutil.copyfile(oldpath, newpath)


def Rename(oldname: StrPath, newname: StrPath, overwrite: bool = False) -> None:
    _check_free(newname, overwrite)
    with _local(oldname):
        os.replace(oldname, newname)
