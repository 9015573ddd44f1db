"""Fitting a module with a Trainer and a loader of one's own."""

import lightning
from torch.utils.data import DataLoader

from nemo_like import PromptedAudioToTextLhotseDataset
from nemo_like.data.sources import read_rows

NO_AUGMENTATION = {"freq_masks": 0, "time_masks": 0}


def make_trainer(**options):
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    return lightning.Trainer(**{"accelerator": "cpu", "limit_val_batches": 0} | quiet | options)


def batches(model, manifest, *groups, **options):
    cuts = [row.cut for row in read_rows(manifest, with_text=True)]
    dataset = PromptedAudioToTextLhotseDataset(model.tokenizer, model.prompt, **options)
    return DataLoader(
        dataset, sampler=[[cuts[index] for index in group] for group in groups], batch_size=None
    )


class Watching(lightning.Callback):
    """Notes the rate, the output and the last gradient that a callback sees."""

    def __init__(self):
        self.outputs, self.rates = [], []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.gradient = module.network.decoder.embedding.grad.clone()
        self.rates.append(optimizer.param_groups[0]["lr"])

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.outputs.append(outputs)
