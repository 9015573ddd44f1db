"""How transformers names Whisper's weights and sizes, for reading and writing alike."""

# Ours, then theirs. Each is matched between dots.
_PARTS = (
    ("self_attention_norm", "self_attn_layer_norm"),
    ("cross_attention_norm", "encoder_attn_layer_norm"),
    ("feed_forward_norm", "final_layer_norm"),
    ("self_attention", "self_attn"),
    ("cross_attention", "encoder_attn"),
    ("feed_forward.up", "fc1"),
    ("feed_forward.down", "fc2"),
    ("query", "q_proj"),
    ("key", "k_proj"),
    ("value", "v_proj"),
    ("out", "out_proj"),
    ("norm", "layer_norm"),
    ("positions", "embed_positions.weight"),
    ("embedding", "embed_tokens.weight"),
)
MEL_FILTERS = "encoder.features.mel_filters"

# Our config fields and their keys in config.json.
ENCODER_KEYS = {
    "num_mels": "num_mel_bins",
    "width": "d_model",
    "num_heads": "encoder_attention_heads",
    "num_layers": "encoder_layers",
    "inner_width": "encoder_ffn_dim",
    "max_positions": "max_source_positions",
}
DECODER_KEYS = {
    "vocab_size": "vocab_size",
    "width": "d_model",
    "num_heads": "decoder_attention_heads",
    "num_layers": "decoder_layers",
    "inner_width": "decoder_ffn_dim",
    "max_positions": "max_target_positions",
}
# Our own key in generation_config.json, which transformers keeps and ignores.
ADDED_LANGUAGES_KEY = "nemo_like_added_languages"
# Settings in generation_config.json that we do not use, and hand on to an export.
CARRIED_KEYS = ("alignment_heads", "max_initial_timestamp_index")


def our_name(name: str) -> str:
    dotted = f".{name.removeprefix('model.')}."
    for ours, theirs in _PARTS:
        dotted = dotted.replace(f".{theirs}.", f".{ours}.")
    return dotted.strip(".")


def their_name(name: str) -> str:
    dotted = f"model.{name}."
    for ours, theirs in _PARTS:
        dotted = dotted.replace(f".{ours}.", f".{theirs}.")
    return dotted.strip(".")
