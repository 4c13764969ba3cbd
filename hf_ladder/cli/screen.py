"""What reaches the screen: our own messages and bars, downloads, and other libraries' errors."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

#: These libraries set a level of their own as they are imported, unless the environment gives one.
_LEVEL_VARIABLES = ("TRANSFORMERS_VERBOSITY", "DATASETS_VERBOSITY", "HF_HUB_VERBOSITY", "LMEVAL_LOG_LEVEL")


@contextmanager
def tidy_screen(quiet: bool, verbose: bool) -> Iterator[None]:
    logging.basicConfig(format="%(levelname)s: %(message)s", level=logging.WARNING if verbose else logging.ERROR)
    logging.getLogger("hf_ladder").setLevel(logging.WARNING)
    if verbose:
        yield
        return
    for variable in _LEVEL_VARIABLES:
        os.environ.setdefault(variable, "error")
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")

    from huggingface_hub.utils import enable_progress_bars
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()  # which turns off the Hub's bars too
    with warnings.catch_warnings(action="ignore"):
        if not quiet:
            enable_progress_bars()
        yield
