"""The two kinds of place that hold a store's files: a folder, and a prefix of a bucket. Neither ever overwrites.

A bucket's methods do as a folder's. A name is relative, with `/`. Every method may raise `DejarunError` or `OSError`.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from dejarun._errors import DejarunError
from dejarun._tape import store

_OWN_CREDENTIALS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_SKIP_SIGNATURE",
)
_KEYS = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."


class Folder:
    def __init__(self, path: str) -> None:
        self.path = path

    def file(self, name: str) -> str:
        """A path from which it can be read. Refuses a way that leads through a link."""
        path = self.path
        for part in name.split("/")[:-1]:
            if part == ".." or os.path.islink(path := os.path.join(path, part)):
                raise DejarunError(f"{path} is a link, and a store's links are never followed. Make it a folder.")
        return os.path.join(self.path, name)

    def names(self, folder: str = "") -> list[str]:
        """The plain files directly in `folder`, without it. Links are left out."""
        with suppress(FileNotFoundError), os.scandir(self.file(f"{folder}/") if folder else self.path) as entries:
            return [entry.name for entry in entries if entry.is_file(follow_symlinks=False)]
        return []

    def folders(self, folder: str) -> list[str]:
        with suppress(FileNotFoundError), os.scandir(self.file(f"{folder}/")) as entries:
            return [f"{folder}/{entry.name}" for entry in entries if entry.is_dir(follow_symlinks=False)]
        return []

    def read(self, name: str) -> bytes:
        """Raises `FileNotFoundError`."""
        with open(self.file(name), "rb") as file:
            return file.read()

    def create(self, name: str, content: bytes) -> None:
        """It appears whole, or not at all. Raises `FileExistsError`."""
        path = self.file(name)
        os.makedirs(self.path, 0o700, exist_ok=True)
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        draft = os.path.join(os.path.dirname(path), f".{os.urandom(8).hex()}{store.DRAFT}")
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            os.link(draft, path)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft)

    def delete(self, name: str) -> None:
        """A missing file is no error."""
        with suppress(FileNotFoundError):
            os.unlink(self.file(name))

    address = file  # its path or URL, for people


class Bucket:
    """`cache` keeps the tapes that were fetched."""

    def __init__(self, url: str, cache: Folder) -> None:
        self.url, self.cache = url, cache
        self._client: Any = None

    def _connect(self) -> Any:
        try:
            from obstore.store import S3Store
        except ImportError:
            raise DejarunError(f"{self.url} needs the s3 extra. Install it: pip install 'dejarun[s3]'") from None
        env = os.environ
        if env.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true" and not any(map(env.get, _OWN_CREDENTIALS)):
            raise DejarunError(f"there are no credentials for {self.url}. {_KEYS}")
        bucket, _, prefix = self.url.removeprefix("s3://").partition("/")
        endpoint = env.get("AWS_ENDPOINT_URL_S3") or env.get("AWS_ENDPOINT_URL") or env.get("AWS_ENDPOINT")
        config: Any = {"endpoint": endpoint} if endpoint else {}
        return S3Store(
            bucket,
            prefix=prefix or None,
            config=config,
            client_options={"allow_http": bool(endpoint), "timeout": timedelta(seconds=120)},
            retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=10)},
        )

    @contextmanager
    def _talking(self) -> Iterator[Any]:
        try:
            self._client = self._client or self._connect()
            yield self._client
        except DejarunError:
            raise
        except Exception as error:
            said = str(error).partition("\n\nDebug source")[0]
            if type(error).__name__ == "AlreadyExistsError":
                raise FileExistsError(said) from None
            if isinstance(error, FileNotFoundError) and "NoSuchBucket" not in said:
                raise
            raise DejarunError(f"cannot use the store {self.url}: {_cause(said)}") from None

    def names(self, folder: str = "") -> list[str]:
        with self._talking() as client:
            return [each["path"].rpartition("/")[2] for each in client.list_with_delimiter(folder or None)["objects"]]

    def everything(self) -> list[str]:
        """The names of its objects, at any depth."""
        with self._talking() as client:
            return [each["path"] for page in client.list() for each in page]

    def has_version(self, name: str) -> bool:
        """Whether an object has a version's id, so that deleting it would only hide it."""
        with suppress(FileNotFoundError), self._talking() as client:
            return client.head(name).get("version") not in (None, "null")
        return False

    def read(self, name: str) -> bytes:
        with self._talking() as client:
            return bytes(client.get(name).bytes())

    def create(self, name: str, content: bytes) -> None:
        with self._talking() as client:
            client.put(name, content, mode="create", use_multipart=False)

    def delete(self, name: str) -> None:
        self.cache.delete(name)
        with suppress(FileNotFoundError), self._talking() as client:
            client.delete(name)

    def file(self, name: str) -> str:
        if not os.path.isfile(path := self.cache.file(name)):
            with suppress(FileExistsError):
                self.cache.create(name, self.read(name))
        return path

    def address(self, name: str) -> str:
        return f"{self.url}/{name}"


Place = Folder | Bucket


def _cause(said: str) -> str:
    if "NoSuchBucket" in said:
        return "there is no such bucket. Make it, or correct DEJARUN_STORE."
    if "/latest/api/token" in said or "Missing SecretAccessKey" in said or "Missing AccessKeyId" in said:
        return f"there are no credentials. {_KEYS}"
    if " 403 " in said or " 401 " in said:
        return f"it refuses these credentials. {_KEYS}"
    return f"{said[:300].rstrip('.')}. Check the network, AWS_ENDPOINT_URL and AWS_REGION."
