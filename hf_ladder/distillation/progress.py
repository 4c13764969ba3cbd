"""A plain bar for the command line, in place of the dictionaries that Trainer prints."""

from transformers import PrinterCallback, ProgressCallback, Trainer


def show_only_a_bar(trainer: Trainer) -> None:
    trainer.remove_callback(PrinterCallback)
    if trainer.pop_callback(ProgressCallback) is not None:
        trainer.add_callback(_Bar)


class _Bar(ProgressCallback):
    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        super().on_train_begin(*args, **kwargs)
        if self.training_bar is not None:
            self.training_bar.set_description_str("Distilling")

    def on_log(self, *args: object, logs: dict[str, float], **kwargs: object) -> None:
        if self.training_bar is not None and "loss" in logs:
            self.training_bar.set_postfix_str(f"KL {logs['loss']:.3f}")
