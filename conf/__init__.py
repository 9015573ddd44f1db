"""Hydra config groups. This file lets setup.py ship them as nemo_like.conf."""
