"""A module with a loss of its own: the focal loss, which weighs the tokens that are still wrong.

nemo-like train module._target_=examples.own_loss.FocalModule module.gamma=2 \\
    model.pretrained=openai/whisper-tiny data.train=examples/demo/train.jsonl out=runs/focal
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

import nemo_like


class FocalModule(nemo_like.SpeechModule):
    def __init__(self, model: nemo_like.SpeechModel, gamma: float = 1.0, **settings: Any) -> None:
        super().__init__(model, **settings)
        self.gamma = gamma

    def training_step(self, batch: nemo_like.PromptedAudioToTextMiniBatch, batch_idx: int) -> Tensor:
        _, targets = batch.get_decoder_inputs_outputs()
        is_target = self.target_mask(batch)
        losses = F.cross_entropy(self(batch)[is_target].float(), targets[is_target], reduction="none")
        return ((-losses).expm1().abs().clamp(min=1e-6) ** self.gamma * losses).mean()
