"""A saved family, read as far as is needed."""

import shutil
import tempfile
from functools import partial
from pathlib import Path

from transformers import CONFIG_NAME
from transformers.utils import GENERATION_CONFIG_NAME

from hf_ladder.errors import LadderError
from hf_ladder.family.entries import rungs_of
from hf_ladder.family.family import Family
from hf_ladder.family.manifest import MANIFEST_FILE, Manifest
from hf_ladder.family.original import FOLDER, Original
from hf_ladder.family.report import REPORT_FILE, read_report
from hf_ladder.family.shards import StoredShards, open_family
from hf_ladder.family.untrusted import check_settings
from hf_ladder.utils.atomic import files_set_aside
from hf_ladder.utils.hub_source import Name, Source
from hf_ladder.utils.tensor_store import Tensors


def is_family(name: Name, revision: str | None) -> bool:
    return Source(name, revision=revision).has(MANIFEST_FILE)


class StoredFamily:
    """A family in a folder or a repo, with its manifest and report. Other files are read when asked for."""

    def __init__(self, name: Name, **options: object) -> None:
        """Of `options`, only the Hub's download keywords count."""
        self.source = Source(name, **options)
        path = self.source.require_inside(self.source.fetch(MANIFEST_FILE))
        self.folder, self.manifest = path.parent, Manifest.read(path)
        self._set_aside = files_set_aside(self.folder, MANIFEST_FILE) if self.source.is_local else {}
        self.report = read_report(self.fetch(REPORT_FILE))
        self.rungs = rungs_of(self.report)
        if list(self.rungs.values()) != [rung.sparsity for rung in self.manifest.rungs]:
            raise LadderError(f"The family is damaged: {REPORT_FILE} and {MANIFEST_FILE} list different rungs.")

    def fetch(self, name: str) -> Path:
        top, _, rest = name.partition("/")
        moved = self._set_aside.get(top)
        return self.source.require_inside(moved / rest if moved else self.source.fetch(name))

    def fetch_metadata(self) -> None:
        """Have the config and the tokenizer in `folder`, and check them."""
        paths = {name: self.fetch(name) for name in (CONFIG_NAME, GENERATION_CONFIG_NAME, *self.manifest.metadata)}
        if self._set_aside:  # transformers needs them side by side
            self._gathered = tempfile.TemporaryDirectory()
            self.folder = Path(self._gathered.name)
            for name, path in paths.items():
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, self.folder / name)
        # transformers reads by name, whatever the manifest lists.
        for path in (*self.folder.iterdir(), *self.folder.glob("additional_chat_templates/*")):
            if path.is_symlink() and path.suffix in (".json", ".jinja", ".txt", ".model"):
                self.source.require_inside(path)
            if path.name in (CONFIG_NAME, GENERATION_CONFIG_NAME, "tokenizer_config.json"):
                check_settings(path)

    def family(self) -> Family:
        """The rungs. A folder's files are opened now, and a repo's are downloaded when first needed."""
        return open_family(self.manifest, self.rungs, self.fetch, eagerly=self.source.is_local)

    def original(self) -> Original | None:
        """What the family carries of its base checkpoint, opened as the rungs are."""
        stored = self.manifest.original
        if not stored.files:
            return None
        unloaded = StoredShards(stored.tensors, self.fetch, self.manifest.checksums)
        if self.source.is_local:
            unloaded.open()
        files = partial(dict, self._original_files()) if self.source.is_local else self._original_files
        return Original(tuple(stored.tensor_names), files, unloaded.read)

    def _original_files(self) -> dict[str, bytes]:
        return {name.removeprefix(f"{FOLDER}/"): self.fetch(name).read_bytes() for name in self.manifest.original.files}

    def base_tensors(self) -> Tensors:
        return StoredShards(self.manifest.base, self.fetch, self.manifest.checksums).read()

    def verify_local_tensors(self) -> None:
        """Check every rung of a folder. A repo's are checked as they are downloaded."""
        if self.source.is_local:
            self.base_tensors()
            if original := self.original():
                original.unloaded()
            family = self.family()
            for rung in family.rungs:
                family.section(rung, family.names[0], "codes" if family.quantized else "values")

    def file_sizes(self) -> dict[str, int]:
        return self.source.sizes(self.manifest.files)
