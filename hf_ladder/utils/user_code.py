"""Importing something that a user names on the command line, from a Python file of their own."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from hf_ladder.errors import LadderError


def import_from_file(reference: str) -> Any:
    """Run the file of `path/to/my.py:Name`, as a module that can import its neighbours, and return that object."""
    location, _, name = reference.rpartition(":")
    file = Path(location).expanduser().resolve()
    # Under a name of its own, so that a file called `copy.py` does not replace that module.
    spec = spec_from_file_location(f"hf_ladder_user_{file.stem}", file) if file.is_file() else None
    if spec is None or spec.loader is None:
        raise LadderError(f"{location} is not a Python file. Name your own code as FILE.py:NAME.")
    module = sys.modules[spec.name] = module_from_spec(spec)
    sys.path.append(str(file.parent))
    spec.loader.exec_module(module)
    if not hasattr(module, name):
        raise LadderError(f"{location} defines no {name!r}.")
    return getattr(module, name)
