"""One way to read files from a folder or from a Hub repo."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError

from hf_ladder.errors import LadderError

#: The last is the HTTP library's own, which a dropped connection raises. Which library that is depends on the version.
HUB_ERRORS: tuple[type[Exception], ...] = (OSError, EntryNotFoundError, HFValidationError, HfHubHTTPError.__bases__[0])
_DOWNLOAD_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download", "subfolder")

#: A folder or a file, or the id of a Hub repo.
Name = str | os.PathLike[str]


def is_local_path(name: Name) -> bool:
    """Whether a name is, or can only be meant as, a path on this machine."""
    if not isinstance(name, str) or name.startswith(("./", "../", "~")) or Path(name).is_absolute():
        return True
    return os.path.exists(name)  # noqa: PTH110  # which, unlike Path's, takes a name of any length


def public_name(name: Name) -> str:
    """What a report or a card may say: a Hub id as it is, and a local path without its folders."""
    return Path(name).resolve().name if is_local_path(name) else str(name)


def without_download_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that a `Source` leaves for others."""
    return {key: value for key, value in options.items() if key not in _DOWNLOAD_OPTIONS}


class Source:
    """A folder, or a repo at the commit from which its first file came."""

    def __init__(self, name: Name, **options: Any) -> None:
        """Of `options`, only the Hub's download keywords are used."""
        self.name = os.fspath(name)
        self.is_local = is_local_path(name)
        self._options = {key: value for key, value in options.items() if key in _DOWNLOAD_OPTIONS}
        self._subfolder = self._options.pop("subfolder", None) or ""
        self._folder = Path(name).expanduser().absolute() / self._subfolder

    def fetch(self, file: str) -> Path:
        if self.is_local:
            if not (self._folder / file).is_file():
                problem = f"has no {file}" if self._folder.is_dir() else "is not a folder"
                raise LadderError(f"{Path(self.name, self._subfolder)} {problem}.")
            return self._folder / file
        try:
            path = Path(hf_hub_download(self.name, file, subfolder=self._subfolder, **self._options))
        except HUB_ERRORS as error:
            raise LadderError(
                f"{self.name} is not a local folder, and the Hub did not give its {file}: {error}"
            ) from error
        # The cache files a download under its commit. Pinning that keeps later reads from a newer push.
        self._options["revision"] = path.parents[len(Path(self._subfolder, file).parts) - 1].name
        return path

    def require_inside(self, path: Path) -> Path:
        """Refuse a link that leads out of the folder, unless to the blobs of a Hub cache that it is a snapshot in."""
        if self.is_local:
            root = self._folder.resolve()
            caches = [folder.parent for folder in root.parents if folder.name == "snapshots"]
            allowed = [root, *(base / "blobs" for cache in caches for base in (cache, cache.parent))]
            if not any(path.resolve().is_relative_to(place) for place in allowed):
                raise LadderError(f"{path} is a link to a file outside its folder. Put the file itself there.")
        return path

    def sizes(self, files: list[str]) -> dict[str, int]:
        """Each file's bytes. Nothing is downloaded, and all are 0 if the Hub cannot be reached."""
        if self.is_local:
            return {file: self.fetch(file).stat().st_size for file in files}
        try:
            api = HfApi(token=self._options.get("token"))
            info = api.model_info(self.name, revision=self._options.get("revision"), files_metadata=True)
        except HUB_ERRORS:
            return dict.fromkeys(files, 0)
        known = {sibling.rfilename: sibling.size or 0 for sibling in info.siblings or ()}
        return {file: known.get(Path(self._subfolder, file).as_posix(), 0) for file in files}

    def has(self, file: str) -> bool:
        try:
            self.fetch(file)
        except LadderError:
            return False
        return True

    def __getstate__(self) -> dict[str, object]:
        # A pickled model must not carry the user's token.
        return vars(self) | {"_options": {key: value for key, value in self._options.items() if key != "token"}}
