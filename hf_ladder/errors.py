"""The error that hf_ladder raises."""


class LadderError(ValueError):
    """A setting, model, data set or folder cannot be used. The message names the cause."""
