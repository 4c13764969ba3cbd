"""Putting a new card where there is one already, without losing a word that the user wrote."""

import hashlib
import logging
import re

from huggingface_hub import constants

logger = logging.getLogger(__name__)

CARD = constants.REPOCARD_NAME
#: Where the new card goes if the user's own has its place.
BESIDE = "README.generated.md"
#: Where a card goes that may have been edited, for all that can be told.
BACKUP = "README.previous.md"
#: How every card of ours begins, once its metadata is past.
MARK = "<!-- Written by hf-ladder."
_END = re.compile(r"<!-- The card ends here \((\w+)\)\. Notes below this line are kept\. -->\n?")
#: The mark of format 1's cards, which have no digest.
_PLAIN_MARK = f"{MARK} Delete this line"


def with_digest(text: str) -> str:
    """A card that ends in its own digest, so that an edit to it can be told."""
    text = text.rstrip("\n") + "\n\n"
    return f"{text}<!-- The card ends here ({_digest(text)}). Notes below this line are kept. -->\n"


def place_card(new: str, existing: bytes | None) -> dict[str, bytes]:
    """The files to write, by name."""
    old = "" if existing is None else existing.decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n")
    if not old.strip():
        return {CARD: new.encode()}
    if (end := _END.search(old)) and _digest(old[: end.start()]) == end[1]:
        return {CARD: (new + old[end.end() :]).encode("utf-8", "surrogateescape")}
    if _PLAIN_MARK in old and existing is not None:
        return {CARD: new.encode(), BACKUP: existing}
    logger.warning("%s has your own text, so it stays as it is. The new card is %s.", CARD, BESIDE)
    return {BESIDE: new.encode()}


def has_own_text(card: bytes) -> bool:
    text = card.decode("utf-8-sig", "replace").replace("\r\n", "\n")
    if end := _END.search(text):
        return _digest(text[: end.start()]) != end[1] or bool(text[end.end() :].strip())
    return _PLAIN_MARK not in text


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "surrogateescape")).hexdigest()[:12]
