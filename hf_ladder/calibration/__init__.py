"""The first stage of a run: its text, the dense model's predictions on that, and passes of the model over it."""
