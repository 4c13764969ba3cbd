"""Putting a new card where there is one already, without losing a word that the user wrote."""

import hashlib
import json
import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import constants

logger = logging.getLogger(__name__)

CARD = constants.REPOCARD_NAME
#: Where the new card goes if the user's own has its place.
BESIDE = "README.generated.md"
#: How every card of ours begins, once its metadata is past.
MARK = "<!-- Written by hf-ladder."
_END = re.compile(r"<!-- The card ends here \((\w+)\)\. Notes below this line are kept\. -->\n?")
_METADATA = re.compile(r"---\n(.*?\n)---\n", re.DOTALL)
_OUR_KEYS = ("base_model", "library_name", "license", "license_name", "license_link", "pipeline_tag", "model-index")


def with_digest(text: str) -> str:
    """A card that ends in its own digest, so that an edit to it can be told."""
    text = text.rstrip("\n") + "\n\n"
    return f"{text}<!-- The card ends here ({_digest(text)}). Notes below this line are kept. -->\n"


def place_card(new: str, existing: bytes | None) -> dict[str, bytes]:
    """The file to write, by its name: the card with the user's notes or, if theirs is edited, one beside it."""
    old = _decode(existing or b"")
    if not old.strip():
        return {CARD: new.encode()}
    if (notes := _notes(old)) is not None:
        return {CARD: (_with_metadata_of(new, old) + notes).encode("utf-8", "surrogateescape")}
    logger.warning(
        "%s has your own text, so it is kept, though it may be out of date. The new card is %s.", CARD, BESIDE
    )
    return {BESIDE: new.encode()}


def has_own_text(card: bytes) -> bool:
    notes = _notes(_decode(card))
    return notes is None or bool(notes.strip())


def _decode(card: bytes) -> str:
    return card.decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n")


def _notes(card: str) -> str | None:
    """What follows a card of ours. None if it is not one, or has been edited."""
    end = _END.search(card)
    return card[end.end() :] if end and _digest(card[: end.start()]) == end[1] else None


def _split(card: str) -> tuple[dict[str, Any], str]:
    """The metadata, and the text after it."""
    if found := _METADATA.match(card):
        with suppress(yaml.YAMLError, TypeError, ValueError):
            return dict(yaml.safe_load(found[1])), card[found.end() :]
    return {}, card


def _with_metadata_of(new: str, old: str) -> str:
    """The new card, with the keys and tags that the user added to the old one, as the Hub's editor invites."""
    (ours, text), theirs = _split(new), _split(old)[0]
    added = {key: value for key, value in theirs.items() if key not in (*_OUR_KEYS, "tags")}
    tags = [tag for tag in theirs.get("tags") or () if tag not in (*ours.get("tags", ()), "distillation")]
    if not added and not tags:
        return new
    merged = ours | added | {"tags": [*ours.get("tags", ()), *tags]}
    return f"---\n{yaml.safe_dump(merged, sort_keys=False, allow_unicode=True)}---\n{text}"


def _digest(card: str) -> str:
    metadata, text = _split(card)
    ours = json.dumps({key: metadata.get(key) for key in _OUR_KEYS}, default=str, sort_keys=True)
    return hashlib.sha256((ours + text.strip()).encode("utf-8", "surrogateescape")).hexdigest()[:12]


def card_in(folder: Path) -> bytes | None:
    return (folder / CARD).read_bytes() if (folder / CARD).is_file() else None
