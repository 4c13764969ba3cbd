"""Training with transformers' Trainer: distilling a family, and fine-tuning a rung."""
