"""Small models with random weights, saved as their publishers would save them."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from .tokens import VOCABULARY

LAYERS = 2
_FAMILIES = {
    "llama": {},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128},
    "gemma3_text": {"tie_word_embeddings": True},
}
_FP8 = {"fp8_static": "static", "fp8_per_token": "dynamic"}


def save(name, root, *, hidden):
    """Returns the folder. Every token uses every expert, so that no rounding changes a route."""
    folder = root / f"{name}-{hidden}"
    if folder.exists():
        return folder
    family = name if name in _FAMILIES else "llama"
    sizes = {"hidden_size": hidden, "intermediate_size": hidden, "vocab_size": VOCABULARY}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 32}
    config = transformers.AutoConfig.for_model(
        family,
        num_hidden_layers=LAYERS,
        max_position_embeddings=1024,
        initializer_range=hidden**-0.5,
        **sizes | _FAMILIES[family],
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for key, weight in model.named_parameters():
        if "norm" in key:  # They all start equal, and one could then pass for another.
            weight.data += 0.3 * torch.randn_like(weight)
    model.save_pretrained(folder)
    if name in _FP8:
        _quantise(folder, _FP8[name])
    elif name == "minicpm5":  # Transformers lacks it. With no experts, its weights are Llama's.
        kind = {"model_type": "minicpm5_moe", "architectures": ["MiniCPM5MoEForCausalLM"]}
        _configure(folder, **kind, first_k_dense_replace=LAYERS, use_gated_attention=False)
    return folder


def _quantise(folder, activations):
    weights = load_file(folder / "model.safetensors")
    for key in [key for key in weights if key.endswith("_proj.weight")]:
        scale = torch.tensor(2.0**-9)
        weights[key] = (weights[key] / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        weights[f"{key}_scale"] = scale
        if activations == "static":
            weights[key.replace(".weight", ".input_scale")] = torch.tensor(0.05)
    save_file(weights, folder / "model.safetensors")
    scheme = {
        "quant_method": "fp8",
        "activation_scheme": activations,
        "ignored_layers": ["lm_head"],
    }
    _configure(folder, quantization_config=scheme)


def _configure(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
