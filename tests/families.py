"""A small model of a family in transformers, timm or diffusers, with its input."""

import inspect

import pytest
import torch

_SMALLER = {
    64: """hidden_size d_model n_embd embed_dim dim emb_dim embedding_size projection_dim word_embed_proj_dim
        pooler_hidden_size""",
    96: "intermediate_size d_ff n_inner ffn_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size",
    2: """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers
        num_key_value_heads num_experts_per_tok""",
    4: """num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads
        num_experts num_local_experts n_routed_experts""",
    16: "head_dim d_kv d_head",
    1: "n_group topk_group first_k_dense_replace",
}
_SMALLER = {name: size for size, names in _SMALLER.items() for name in names.split()}


def _shrink(config):
    for name, value in list(vars(config).items()):
        if type(value) is int and name in _SMALLER:
            setattr(config, name, min(value, _SMALLER[name]))
        elif name.endswith("layer_types") and isinstance(value, list):
            setattr(config, name, [value[0], value[-1]])
        elif type(value) is float and ("layerdrop" in name or "mask_" in name):
            setattr(config, name, 0.0)  # what runs would be left to chance
        elif name.endswith("_config") and hasattr(value, "to_dict"):
            _shrink(value)
    return config


def _inputs(model):
    config, names = model.config, inspect.signature(model.forward).parameters
    vision, tokens = getattr(config, "vision_config", config), torch.arange(3, 35).view(2, 16)
    side = getattr(vision, "image_size", 64)
    sides = (side, side) if isinstance(side, int) else side
    made = {
        "input_ids": lambda: tokens,
        "pixel_values": lambda: torch.randn(2, getattr(vision, "num_channels", 3), *sides),
        "input_values": lambda: torch.randn(2, 8000),
        "input_features": lambda: torch.randn(1, config.num_mel_bins, 3000),
    }
    inputs = {model.main_input_name: made[model.main_input_name]()}
    if "decoder_input_ids" in names:
        inputs["decoder_input_ids"] = tokens[: len(inputs[model.main_input_name]), :8]
    if "return_loss" in names and "pixel_values" in names:
        inputs |= {name: made[name]() for name in ("input_ids", "pixel_values")}
    return inputs


def of_transformers(family, checkpointed):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModel.from_config(_shrink(transformers.AutoConfig.for_model(family)))
    if checkpointed:
        model.gradient_checkpointing_enable()
    return model, _inputs(model)


def of_timm(name, checkpointed):
    model = pytest.importorskip("timm").create_model(name)
    if checkpointed:
        model.set_grad_checkpointing()
    return model, torch.randn(2, *model.pretrained_cfg["input_size"])


def _diffusers():
    """The arguments of each class, and the shapes or the values of its inputs."""
    unet = {"block_out_channels": (32, 64), "layers_per_block": 1}
    crossing = {**unet, "cross_attention_dim": 32, "attention_head_dim": 8}
    heads = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16}
    step, text = {"timestep": torch.ones(2)}, {"encoder_hidden_states": (2, 7, 32)}
    pooled = {**step, **text, "pooled_projections": (2, 32)}

    def blocks(plain, attending):
        names = {"down_block_types": (attending, plain), "up_block_types": (plain, attending)}
        return {key: [name.format(key.split("_")[0].title()) for name in two] for key, two in names.items()}

    return {
        "UNet2DModel": ({**unet, **blocks("{}Block2D", "Attn{}Block2D")}, {"sample": (2, 3, 16, 16), **step}),
        "UNet2DConditionModel": (
            {**crossing, **blocks("{}Block2D", "CrossAttn{}Block2D")},
            {"sample": (2, 4, 16, 16), **step, **text},
        ),
        "UNet3DConditionModel": (
            {**crossing, **blocks("{}Block3D", "CrossAttn{}Block3D")},
            {"sample": (2, 4, 2, 16, 16), **step, **text},
        ),
        "ControlNetModel": (
            {**crossing, "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D")},
            {"sample": (2, 4, 8, 8), "controlnet_cond": (2, 3, 64, 64), **step, **text},
        ),
        "AutoencoderKL": ({}, {"sample": (2, 3, 16, 16)}),
        "AutoencoderTiny": ({}, {"sample": (2, 3, 32, 32)}),
        "VQModel": ({}, {"sample": (2, 3, 16, 16)}),
        "DiTTransformer2DModel": (
            {**heads, "sample_size": 8},
            {"hidden_states": (2, 4, 8, 8), "class_labels": torch.ones(2, dtype=torch.long), **step},
        ),
        "PixArtTransformer2DModel": (
            {**heads, "sample_size": 8, "cross_attention_dim": 32},
            {
                "hidden_states": (2, 4, 8, 8),
                "added_cond_kwargs": dict.fromkeys(("resolution", "aspect_ratio")),
                **step,
                **text,
            },
        ),
        "SD3Transformer2DModel": (
            {**heads, "joint_attention_dim": 32, "caption_projection_dim": 32, "pooled_projection_dim": 32},
            {"hidden_states": (2, 16, 8, 8), **pooled},
        ),
        "FluxTransformer2DModel": (
            {
                **heads,
                "num_single_layers": 2,
                "joint_attention_dim": 32,
                "pooled_projection_dim": 32,
                "axes_dims_rope": (4, 4, 8),
            },
            {"hidden_states": (2, 16, 64), "img_ids": (16, 3), "txt_ids": (7, 3), **pooled},
        ),
        "CogVideoXTransformer3DModel": (
            {
                **heads,
                "text_embed_dim": 32,
                "sample_width": 8,
                "sample_height": 8,
                "sample_frames": 5,
                "max_text_seq_length": 7,
            },
            {"hidden_states": (2, 2, 16, 8, 8), **step, **text},
        ),
        "WanTransformer3DModel": (
            {**heads, "text_dim": 32, "ffn_dim": 64},
            {"hidden_states": (2, 16, 2, 8, 8), **step, **text},
        ),
        "SanaTransformer2DModel": (
            {
                **heads,
                "num_cross_attention_heads": 2,
                "cross_attention_head_dim": 16,
                "cross_attention_dim": 32,
                "caption_channels": 32,
            },
            {"hidden_states": (2, 32, 8, 8), **step, **text},
        ),
    }


DIFFUSERS = list(_diffusers())


def of_diffusers(name, checkpointed):
    arguments, inputs = _diffusers()[name]
    model = getattr(pytest.importorskip("diffusers"), name)(**arguments)
    if checkpointed:
        model.enable_gradient_checkpointing()
    return model, {
        key: torch.randn(value) if type(value) is tuple else value for key, value in inputs.items()
    }
