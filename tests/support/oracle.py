"""Small random models from transformers, with the pocket model's tokenizer."""

import shutil

import peft
import torch
import transformers

from bench.families import SMALL
from support.pocket import POCKET

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def random_model(folder, family="Llama", dtype=torch.float16, **settings):
    """Returns the model in float32, with exactly the values that were saved."""
    model = getattr(transformers, f"{family}ForCausalLM")(getattr(transformers, f"{family}Config")(**SMALL | settings))
    for name, parameter in model.named_parameters():
        parameter.data = 1 + 0.2 * torch.randn_like(parameter) if "norm" in name else 0.15 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(POCKET / "fp16" / name, folder)
    return load(folder)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0]


def random_ids(count):
    return torch.randint(3, 640, (count,)).tolist()


def trained(model, folder, **settings):
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": PROJECTIONS, **settings}))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data = (parameter.data + 0.05 * torch.randn_like(parameter)).half().float()
    adapted.save_pretrained(folder)
    return adapted.eval()
