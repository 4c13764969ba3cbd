"""The sparse runtime: target matrices held compressed, and multiplied as they are."""
