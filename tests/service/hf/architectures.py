"""Builds any of Transformers' architectures at a tiny size, and makes inputs for it."""

import copy
import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.service.transformers_kit import batch

MOST_PARAMETERS = 30_000_000
# A size is lowered to this if the config's default is larger. The keys are the configs' spellings of it.
_SIZES = {
    32: "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size intermediate_size ffn_dim d_ff "
    "encoder_ffn_dim decoder_ffn_dim ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size "
    "intermediate_size_mlp shared_intermediate_size d_inner hidden_dim lru_width projection_dim dff "
    "cross_attention_hidden_size",
    8: "head_dim d_kv d_head global_head_dim rotary_dim v_head_dim qk_rope_head_dim qk_nope_head_dim "
    "kv_lora_rank q_lora_rank hidden_size_per_layer_input",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "attention_heads num_key_value_heads num_experts num_local_experts n_routed_experts sliding_window "
    "attention_chunk_size attention_window_size",
    3: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers depth",
    2: "num_experts_per_tok",
    1: "n_group topk_group first_k_dense_replace",
    512: "vocab_size vocab_size_per_layer_input",
}
_LIMITS = {name: size for size, names in _SIZES.items() for name in names.split()}


def model_classes():
    """A class name for each model type: the one that generates text, if there is one."""
    tables = (
        modeling_auto.MODEL_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    )
    names = {kind: name for table in tables for kind, name in table.items()}
    return {kind: name if isinstance(name, str) else name[0] for kind, name in sorted(names.items())}


def shrink(config):
    fields = vars(config)
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in list(fields.items()):
        if isinstance(value, transformers.PreTrainedConfig):
            shrink(value)
        elif type(value) is int and name in _LIMITS:
            fields[name] = min(value, _LIMITS[name])
        elif type(value) is int and name.endswith(("token_id", "token_index")) and value >= 512:
            fields[name] = 2
        elif isinstance(value, list) and type(layers) is int and len(value) == layers > 3:
            fields[name] = [*value[:2], value[-1]]  # one for each layer; the last is often of another kind
    if "qk_head_dim" in fields:
        fields["qk_head_dim"] = 16
    if fields.get("decoder_start_token_id", 1) is None:
        fields["decoder_start_token_id"] = 1
    return config


def build(class_name, config, implementation, device="cpu"):
    with torch.random.fork_rng([]), torch.device(device):
        torch.manual_seed(0)
        cls = getattr(transformers, class_name)
        return cls._from_config(copy.deepcopy(config), attn_implementation=implementation).float().eval()


def inputs_for(model):
    """Right-padded text, and an image or a sound if the model cannot do without."""
    config, parameters = model.config, inspect.signature(model.forward).parameters
    random = {"generator": torch.Generator().manual_seed(2)}
    inputs = batch("right") if "input_ids" in parameters else {}
    needs = {model.main_input_name} if isinstance(model.main_input_name, str) else set(model.main_input_name)
    is_optional = model.can_generate() or hasattr(config, "image_token_id")  # it stands among the text
    if "pixel_values" in needs or ("pixel_values" in parameters and not is_optional):
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", 64)
        size = (size, size) if isinstance(size, int) else tuple(size)
        assert max(size) <= 512, "its images are too large"
        inputs["pixel_values"] = torch.randn(3, getattr(vision, "num_channels", 3), *size, **random)
    if "input_values" in needs:
        inputs["input_values"] = torch.randn(3, 4000, **random)
    if "decoder_input_ids" in parameters:
        inputs["decoder_input_ids"] = batch("none", (5, 5, 5))["input_ids"]
    return inputs
