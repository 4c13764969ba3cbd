"""Scoring a model on corpora and on lm-eval's tasks."""

from pathlib import Path

#: What to give `evaluate.load`.
METRIC_PATH = str(Path(__file__).with_name("next_token_loss.py"))
