"""Where a file or a folder is: on a disk, or in an object store, which Arrow reaches through its vendor's SDK.

A store has only objects. A folder there is a prefix of some, and it can't be renamed. So it is written in its place,
under a mark that is removed last, and until then it counts as missing.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.fs

from dgl_dgcnhn.errors import StoreError, UserError

_SCHEMES = ("s3", "gs", "abfs", "abfss")
_URL = re.compile(r"([A-Za-z][\w+.:-]+):(?:/+|$)(.*)", re.DOTALL)  # a Path has only one of the two slashes left
_UNFINISHED = ".partial"
ATTEMPTS = 5
SILENT_SECONDS = 10  # after which a request is given up, and tried again
_BYTES_AT_A_TIME = 2**26
_IN_ONE_REQUEST = 2**22
_LARGEST_COPY = 5 * 2**30  # that S3 makes by itself

# For each folder that this process has locked: what raises an error if it has lost that lock.
fences: dict["StorePath", Callable[[], None]] = {}


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


@cache
def _client(scheme: str, bucket: str, endpoint: str | None) -> pyarrow.fs.FileSystem:
    """Each SDK finds its credentials by itself."""
    if scheme == "gs":
        return pyarrow.fs.GcsFileSystem(retry_time_limit=timedelta(seconds=ATTEMPTS * SILENT_SECONDS))
    if scheme == "s3":
        region = _variable("AWS_REGION", "AWS_DEFAULT_REGION")
        return pyarrow.fs.S3FileSystem(
            endpoint_override=endpoint,
            region=region or (None if endpoint else pyarrow.fs.resolve_s3_region(bucket)),
            retry_strategy=pyarrow.fs.AwsStandardS3RetryStrategy(int(_variable("AWS_MAX_ATTEMPTS") or ATTEMPTS)),
            request_timeout=SILENT_SECONDS,
            connect_timeout=SILENT_SECONDS,
            allow_delayed_open=True,  # a small object takes one request
            background_writes=False,  # which would hold a whole file in memory
        )
    account = bucket.partition("@")[2].partition(".")[0]
    if not (account := account or _variable("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT") or ""):
        raise UserError(f"{scheme}://{bucket} names no account. Write {scheme}://CONTAINER@ACCOUNT/PATH.")
    key = _variable("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY")
    return pyarrow.fs.AzureFileSystem(account, key, sas_token=None if key else _variable("AZURE_STORAGE_SAS_TOKEN"))


def _explained(verb: str, path: "StorePath", error: Exception) -> StoreError:
    cause = " ".join(str(error).split()).rpartition("AWS Error ")[2][:300].rstrip(".")
    if "NO_SUCH_BUCKET" in cause:
        way_out = "Create the bucket, or correct its name"
    elif re.search(r"(?i)denied|forbidden|unauthori|credential|signature|access_?key|token|\b40[13]\b", cause):
        way_out = "Check the credentials, and that they may list, read, write and delete there"
    elif "No space left" in cause:
        way_out = "Set TMPDIR to a disk with more room"
    else:
        way_out = "Check the store, its endpoint and its region. What it held is kept, and a run goes on with --resume"
    return StoreError(f"Can't {verb} {path}: {cause}. {way_out}.")


@dataclass(frozen=True, order=True)
class StorePath:
    """It has those methods of a `Path` that a store can answer. No function of the system takes it for a local one."""

    scheme: str
    bucket: str
    key: PurePosixPath

    def __str__(self) -> str:
        return f"{self.scheme}://{'/'.join(self.parts)}"

    def __truediv__(self, name: str | os.PathLike[str]) -> "StorePath":
        return replace(self, key=self.key / name)

    @property
    def parts(self) -> tuple[str, ...]:
        return self.bucket, *self.key.parts

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def suffix(self) -> str:
        return self.key.suffix

    @property
    def parent(self) -> "StorePath":
        return replace(self, key=self.key.parent)

    @property
    def parents(self) -> list["StorePath"]:
        return [replace(self, key=key) for key in self.key.parents]

    def with_name(self, name: str) -> "StorePath":
        if not self.name:
            raise UserError(f"{self} is a whole bucket. Name a path in it.")
        return self.parent / name

    def resolve(self) -> "StorePath":
        return self

    absolute = resolve

    @property
    def arrow_path(self) -> str:
        return "/".join([self.bucket.partition("@")[0], *self.key.parts])

    @contextmanager
    def _request(self, verb: str) -> Iterator[Any]:
        """Yields the client, which has made its retries by the time that it fails."""
        for folder, check in list(fences.items()) if verb in ("write", "remove") else ():
            if folder in (self, *self.parents):
                check()
        try:
            yield _client(self.scheme, self.bucket, _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"))
        except (OSError, pa.ArrowException) as error:
            if isinstance(error, FileNotFoundError | pa.ArrowInvalid) and verb in ("read", "remove"):  # of the object
                raise
            raise _explained(verb, self, error) from None

    def info(self) -> pyarrow.fs.FileInfo:
        with self._request("look for") as client:
            return client.get_file_info(self.arrow_path)

    def listing(self) -> dict[PurePosixPath, pyarrow.fs.FileInfo]:
        """Returns all objects in the folder and below it, by their relative names."""
        with self._request("list") as client:
            found = client.get_file_info(pyarrow.fs.FileSelector(self.arrow_path, True, True))
        return {PurePosixPath(each.path).relative_to(self.arrow_path): each for each in found if each.is_file}

    def is_file(self) -> bool:
        return self.info().is_file

    def _is_whole(self) -> bool:
        names = self.listing()
        return bool(names) and PurePosixPath(_UNFINISHED) not in names

    def is_dir(self) -> bool:
        return self.info().type == pyarrow.fs.FileType.Directory and self._is_whole()

    def exists(self) -> bool:
        found = self.info()
        return found.is_file or (found.type == pyarrow.fs.FileType.Directory and self._is_whole())

    def iterdir(self) -> list["StorePath"]:
        return [self / name for name in sorted({name.parts[0] for name in self.listing()} - {_UNFINISHED})]

    def glob(self, pattern: str) -> list["StorePath"]:
        """Only of the folder's own entries."""
        return [path for path in self.iterdir() if path.key.match(pattern)]

    def read_bytes(self) -> bytes:
        with self._request("read") as client, client.open_input_file(self.arrow_path) as file:
            return file.read()

    def read_text(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return self.read_bytes().decode(encoding, errors)

    def arrow_schema(self) -> pa.Schema:
        """Fetches only the end of the file."""
        with self._request("read") as client, client.open_input_file(self.arrow_path) as file:
            return pa.ipc.open_file(file).schema

    def download(self, to: Path) -> None:
        with self._request("read") as client, client.open_input_file(self.arrow_path) as source, open(to, "wb") as file:
            shutil.copyfileobj(source, file, _BYTES_AT_A_TIME)

    def upload(self, file: Path) -> None:
        """If it fails, the object may be cut short. Arrow's own `copy_files` would not report that."""
        with (
            open(file, "rb") as source,
            self._request("write") as client,
            client.open_output_stream(self.arrow_path, compression=None) as sink,
        ):
            shutil.copyfileobj(source, sink, _BYTES_AT_A_TIME)

    def replace_with(self, file: Path) -> None:
        """The object appears whole, or stays as it was."""
        # Arrow empties an Azure blob before it writes it.
        if file.stat().st_size <= _IN_ONE_REQUEST and not self.scheme.startswith("abfs"):
            return self.upload(file)
        whole = self.with_name(f".{self.name}{_UNFINISHED}")
        whole.upload(file)
        self.copy_from(whole)
        whole.remove()

    def copy_from(self, source: "StorePath") -> None:
        """Within one bucket."""
        if (source.info().size or 0) > _LARGEST_COPY:
            with local_copy(source) as copy:
                return self.upload(copy)
        with self._request("write") as client:
            client.copy_file(source.arrow_path, self.arrow_path)

    def remove(self) -> None:
        """An object, or all that a folder holds."""
        found = self.info()
        if found.type != pyarrow.fs.FileType.NotFound:
            with suppress(FileNotFoundError), self._request("remove") as client:
                (client.delete_file if found.is_file else client.delete_dir)(self.arrow_path)

    def start_folder(self) -> None:
        """Makes it an empty folder that is being written."""
        self.remove()
        with tempfile.NamedTemporaryFile() as nothing:
            (self / _UNFINISHED).upload(Path(nothing.name))

    def finish_folder(self) -> None:
        (self / _UNFINISHED).remove()


Location = Path | StorePath


def location(name: str | Location) -> Location:
    """Returns what a user has named. Any other URL is refused, since it would name a local folder such as `ftp:`."""
    if isinstance(name, StorePath):
        return name
    if not (url := _URL.match(str(name))):
        return Path(name)
    scheme = url[1].lower()
    bucket, _, key = url[2].partition("/")
    if ":" in bucket and "@" in url[2]:
        raise UserError(f"A URL ({scheme}://...) holds credentials. Put them in the store's usual variables.")
    if scheme not in _SCHEMES or not bucket:
        raise UserError(
            f"{url[1]}://{url[2]} is a URL that can't be used. Give a local path, s3://BUCKET/PATH, gs://BUCKET/PATH "
            "or abfs://CONTAINER@ACCOUNT/PATH."
        )
    return StorePath(scheme, bucket, PurePosixPath(key.lstrip("/")))


def local_path(name: str | Location) -> Path:
    """For what a store can't hold."""
    if isinstance(found := location(name), StorePath):
        raise UserError(
            f"{found} is a URL, and only a local or mounted path works here. "
            "`dgcnhn publish RUN --to FOLDER` copies a model from a store to a folder."
        )
    return found


def download_folder(folder: StorePath, to: Path) -> None:
    for name in folder.listing():
        (to / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).download(to / name)


@contextmanager
def local_copy(path: Location) -> Iterator[Path]:
    """Yields the file or folder on a disk. An error within names the original, and a mapped file outlasts the block."""
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="dgcnhn-") as folder:
        copy = Path(folder, path.name or path.bucket)
        download_folder(path, copy) if path.is_dir() else path.download(copy)
        try:
            yield copy
        except UserError as error:
            error.args = (str(error).replace(str(copy), str(path)),)
            raise
