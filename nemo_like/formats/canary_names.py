"""How NeMo and transformers name the weights of a FastConformer model."""

import re

# Ours, NeMo's and transformers', for each side. They are matched between dots, in this order.
_ENCODER = (
    ("encoder.projection", "encoder_decoder_proj", "decoder.proj"),
    ("encoder.features.window", "preprocessor.featurizer.window", "preprocessor.featurizer.window"),
    ("encoder.features.mel_filters", "preprocessor.featurizer.fb", "preprocessor.featurizer.fb"),
    ("subsampling.first", "pre_encode.conv.0", "subsampling.layers.0"),
    *(
        (f"subsampling.depthwise.{n}", f"pre_encode.conv.{3 * n + 2}", f"subsampling.layers.{3 * n + 2}")
        for n in range(5)
    ),
    *(
        (f"subsampling.pointwise.{n}", f"pre_encode.conv.{3 * n + 3}", f"subsampling.layers.{3 * n + 3}")
        for n in range(5)
    ),
    ("subsampling.out", "pre_encode.out", "subsampling.linear"),
    ("attention.query", "self_attn.linear_q", "self_attn.q_proj"),
    ("attention.key", "self_attn.linear_k", "self_attn.k_proj"),
    ("attention.value", "self_attn.linear_v", "self_attn.v_proj"),
    ("attention.out", "self_attn.linear_out", "self_attn.o_proj"),
    ("attention.distance", "self_attn.linear_pos", "self_attn.relative_k_proj"),
    ("attention.content_bias", "self_attn.pos_bias_u", "self_attn.bias_u"),
    ("attention.distance_bias", "self_attn.pos_bias_v", "self_attn.bias_v"),
    ("convolution.gate", "conv.pointwise_conv1", "conv.pointwise_conv1"),
    ("convolution.depthwise", "conv.depthwise_conv", "conv.depthwise_conv"),
    ("convolution.batch_norm", "conv.batch_norm", "conv.norm"),
    ("convolution.out", "conv.pointwise_conv2", "conv.pointwise_conv2"),
    ("up", "linear1", "linear1"),
    ("down", "linear2", "linear2"),
    ("feed_forward1_norm", "norm_feed_forward1", "norm_feed_forward1"),
    ("feed_forward2_norm", "norm_feed_forward2", "norm_feed_forward2"),
    ("attention_norm", "norm_self_att", "norm_self_att"),
    ("convolution_norm", "norm_conv", "norm_conv"),
    ("out_norm", "norm_out", "norm_out"),
)
_DECODER = (
    ("decoder.embedding", "transf_decoder._embedding.token_embedding.weight", "decoder.embed_tokens.weight"),
    ("decoder.positions", "transf_decoder._embedding.position_embedding.pos_enc", "decoder.pos_emb.weight"),
    ("decoder.embedding_norm", "transf_decoder._embedding.layer_norm", "decoder.embedding_layernorm"),
    ("decoder.norm", "transf_decoder._decoder.final_layer_norm", "decoder.norm"),
    ("decoder.output_weight", "log_softmax.mlp.layer0.weight", "proj_out.weight"),
    ("decoder.output_bias", "log_softmax.mlp.layer0.bias", "proj_out.bias"),
    ("decoder.layers", "transf_decoder._decoder.layers", "decoder.layers"),
    ("self_attention_norm", "layer_norm_1", "input_layernorm"),
    ("cross_attention_norm", "layer_norm_2", "post_attention_layernorm"),
    ("feed_forward_norm", "layer_norm_3", "final_layernorm"),
    ("self_attention", "first_sub_layer", "self_attn"),
    ("cross_attention", "second_sub_layer", "encoder_attn"),
    ("feed_forward.up", "third_sub_layer.dense_in", "mlp.fc1"),
    ("feed_forward.down", "third_sub_layer.dense_out", "mlp.fc2"),
    ("query", "query_net", "q_proj"),
    ("key", "key_net", "k_proj"),
    ("value", "value_net", "v_proj"),
    ("out", "out_projection", "o_proj"),
)
OURS, NEMO, TRANSFORMERS = range(3)
MEL_FILTERS, WINDOW = "encoder.features.mel_filters", "encoder.features.window"
EMBEDDING, OUTPUT_WEIGHT, POSITIONS = "decoder.embedding", "decoder.output_weight", "decoder.positions"


def _rename(name: str, sources: tuple[int, ...], target: int) -> str:
    table = _ENCODER if re.match(r"encoder|preprocessor|decoder\.proj\.", name) else _DECODER
    dotted = f".{name}."
    for row in table:
        for source in sources:
            dotted = dotted.replace(f".{row[source]}.", f".{row[target]}.")
    return dotted.strip(".")


def our_name(name: str) -> str:
    """Either spelling: Cohere Transcribe's transformers checkpoint has NeMo's names."""
    return _rename(name.removeprefix("model."), (NEMO, TRANSFORMERS), OURS)


def nemo_name(name: str) -> str:
    return _rename(name, (OURS,), NEMO)


def transformers_name(name: str) -> str:
    renamed = _rename(name, (OURS,), TRANSFORMERS)
    return renamed if renamed.startswith("proj_out.") else f"model.{renamed}"
