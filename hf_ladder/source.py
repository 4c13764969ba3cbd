"""One way to read files from a folder or from a Hub repo."""

import os
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError

from .errors import LadderError

_DOWNLOAD_KEYWORDS = ("revision", "token", "cache_dir", "local_files_only", "force_download")


class Source:
    """A folder, or a repo at the commit from which its first file came."""

    def __init__(self, name: str | os.PathLike[str], keywords: dict[str, Any]) -> None:
        """Takes the keywords that concern downloading out of `keywords`."""
        self.name = os.fspath(name)
        self.is_local = Path(name).expanduser().exists() or not isinstance(name, str) or Path(name).is_absolute()
        self._subfolder = keywords.pop("subfolder", None) or ""
        self._folder = Path(name).expanduser().absolute() / self._subfolder
        self._options = {key: keywords.pop(key) for key in _DOWNLOAD_KEYWORDS if key in keywords}

    def fetch(self, file: str) -> Path:
        if self.is_local:
            if not (self._folder / file).is_file():
                problem = f"has no {file}" if self._folder.is_dir() else "is not a folder"
                raise LadderError(f"{Path(self.name, self._subfolder)} {problem}.")
            return self._folder / file
        try:
            path = Path(hf_hub_download(self.name, file, subfolder=self._subfolder, **self._options))
        except (EntryNotFoundError, HfHubHTTPError, HFValidationError) as error:
            raise LadderError(
                f"{self.name} is not a local folder, and the Hub did not give its {file}: {error}"
            ) from error
        # The cache files a download under its commit. Pinning that keeps later reads from a newer push.
        self._options["revision"] = path.parents[len(Path(self._subfolder, file).parts) - 1].name
        return path

    def has(self, file: str) -> bool:
        try:
            self.fetch(file)
        except LadderError:
            return False
        return True

    def __getstate__(self) -> dict[str, Any]:
        # A pickled model must not carry the user's token.
        return vars(self) | {"_options": {key: value for key, value in self._options.items() if key != "token"}}
