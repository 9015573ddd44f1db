#!/bin/sh
# Tries two schedules with two rates, each in a folder of its own, and ranks them. Run it again to continue.
# Any arguments are further settings, which outrank these.
exec nemo-like train --multirun scheduler=linear,cosine optim.lr_scale=1,2 \
    model.pretrained=openai/whisper-tiny data.train="$(dirname "$0")/demo/train.jsonl" out=runs/sweep "$@"
