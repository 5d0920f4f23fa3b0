"""The stored format, the files of other optimizers, and the decision between resuming and fine-tuning."""
