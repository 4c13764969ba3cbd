"""From what a user names as data to corpora with distinct names."""

import logging
import os
import re
from dataclasses import replace
from pathlib import Path

from hf_ladder.data.hub_datasets import NAMED_CORPORA
from hf_ladder.data.names import SourceKind, kind_of
from hf_ladder.errors import LadderError
from hf_ladder.evaluation.corpora import Corpus, Cutting, read_corpus
from hf_ladder.utils.hub_source import HUB_ERRORS

logger = logging.getLogger(__name__)


_UNREACHABLE: tuple[type[Exception], ...] = (LadderError, *HUB_ERRORS)
_HUB_ID = re.compile(r"[\w.-]+(/[\w.-]+)?", re.ASCII)
_LONGEST_NAME = 255


def paper_corpora(cutting: Cutting) -> list[Corpus]:
    """The paper's corpora that can be had. Nobody named them, so one that is missing must not cost the others."""
    corpora, errors = [], []
    for name in NAMED_CORPORA:
        try:
            corpora.append(replace(read_corpus(name, cutting), public_name=name))
        except _UNREACHABLE as error:
            errors.append(f"{name} is left out: {error}")
    if not corpora:
        raise LadderError(f"None of the default corpora can be read, so name your own with --data. {errors[0]}")
    for message in errors:
        logger.warning("%s", message)
    return corpora


def read_corpora(data: object, cutting: Cutting) -> list[Corpus]:
    """Read `data`, which is one source, a list of files and names, or `{name: source}`."""
    if type(data) is dict and "input_ids" not in data:
        return [
            replace(read_corpus(source, cutting), name=str(name), public_name=str(name))
            for name, source in data.items()
        ]
    if not (isinstance(data, list | tuple) and data and all(map(_is_name, data))):
        corpus = read_corpus(data, cutting)
        return [replace(corpus, public_name=corpus.name)]
    corpora = [read_corpus(source, cutting) for source in data]
    if len({corpus.name for corpus in corpora}) == len(corpora):
        return [replace(corpus, public_name=corpus.name) for corpus in corpora]
    # Such as wikitext2/test.txt and ptb/test.txt. The screen shows their folders, which a card must not name.
    names = ["/".join(Path(source).absolute().parts[-2:]) for source in data]
    if len(set(names)) < len(names):
        raise LadderError(f"Some corpora have the same name: {names}. Give each once, or name them in a dict.")
    return [
        replace(corpus, name=names[place], public_name=f"{corpus.name} ({place + 1})")
        for place, corpus in enumerate(corpora)
    ]


def _is_name(item: object) -> bool:
    """Whether an item of a list could only be a file or a data set's name, and not a document."""
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    if not 0 < len(item) <= _LONGEST_NAME or not item.isprintable():
        return False
    return bool(_HUB_ID.fullmatch(item)) or kind_of(item) is SourceKind.PATH
