"""Finding the tokenizer that goes with a model."""

import logging

from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from hf_ladder.models.checkpoint_files import cache_of, loaded_commit

logger = logging.getLogger(__name__)


def tokenizer_of(model: PreTrainedModel, trust_remote_code: bool = False) -> PreTrainedTokenizerBase | None:
    """Its family's, or else the one that was saved with the model, at the commit that the model came from."""
    if hasattr(model, "ladder"):
        return model.ladder.tokenizer
    if not (name := model.config.name_or_path):
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name, revision=loaded_commit(model), cache_dir=cache_of(name), trust_remote_code=trust_remote_code
        )
    except (OSError, ValueError, TypeError, ImportError) as error:
        logger.warning("No tokenizer loads from %s, so the family will have none: %s", name, error)
        return None
    # With no tokenizer files, transformers builds one that knows only its special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None
