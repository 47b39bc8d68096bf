"""Small random models of the families beyond Llama's, with awkward sizes, and transformers' answers for them."""

import re
from unittest import mock

import peft
import torch
import transformers

from bench.families import CASES, GEMMA3, GEMMA4, MINISTRAL3, QWEN3_5, load, saved, write
from cogmill.engine.readout import Readout
from support import oracle, pocket

__all__ = ["CASES", "MULTIMODAL", "adapted", "errors", "load", "row_errors", "saved", "write", "write_multimodal"]


_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN_VISION = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 96}
_QWEN3_VISION = {"vision_config": _QWEN_VISION | {"num_position_embeddings": 4, "deepstack_visual_indexes": [0]}}
_THREE_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 4, 4]}}
_PIXTRAL = {"vision_config": _VISION | {"model_type": "pixtral", "head_dim": 8, "image_size": 8, "patch_size": 4}}
MULTIMODAL = {  # the language model's settings, and the others
    "Gemma3": (GEMMA3, {"vision_config": _VISION | {"image_size": 8, "patch_size": 4}, "mm_tokens_per_image": 4}),
    "Gemma4": (GEMMA4, {"vision_config": _VISION | {"num_key_value_heads": 1, "position_embedding_size": 4}}),
    "Gemma4Unified": (GEMMA4, {}),
    "Mistral3": ({"model_type": "mistral"}, _PIXTRAL),
    "Mistral3, Ministral": (MINISTRAL3 | {"model_type": "ministral3"}, _PIXTRAL),
    "Qwen2_5_VL": (_THREE_AXES, {"vision_config": _QWEN_VISION | {"fullatt_block_indexes": [0]}}),
    "Qwen3VL": (_THREE_AXES | {"head_dim": 24}, _QWEN3_VISION),
    "Qwen3VLMoe": (_THREE_AXES | {"head_dim": 24, "num_experts": 5, "moe_intermediate_size": 72}, _QWEN3_VISION),
    "Qwen3_5": (QWEN3_5, {"vision_config": _QWEN_VISION | {"num_position_embeddings": 4}}),
}


def write_multimodal(folder, case="Gemma3"):
    text, others = MULTIMODAL[case]
    kind = getattr(transformers, f"{case.partition(',')[0]}ForConditionalGeneration")
    return saved(kind(kind.config_class(text_config=oracle.SMALL | text, **others)), folder)


def adapted(base, folder, **settings):
    """The model in `base` with a new adapter, saved in `folder`. By default it is on all that may have one."""
    model = load(base)
    # Experts are not modules of their own.
    linears = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    targets = [name for name in linears if re.search(r"_proj\b|\.in_proj|per_layer", name)]
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": targets, **settings}))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = (parameter.data + 0.05 * torch.randn_like(parameter)).half().float()
    model.save_pretrained(folder)
    return model.eval()


def errors(llm, model, ids, lora=None, steps=3):
    """Of the logits for a prompt, and of those in the decode steps that follow it."""
    got, want = _logits(llm, model, ids, lora, steps)
    return tuple(
        pocket.error(*pair) for pair in zip(got.split([len(ids), steps]), want.split([len(ids), steps]), strict=True)
    )


def row_errors(llm, model, ids, lora=None, steps=3):
    """The same for each token. In a mixture, rounding may flip a router's near-tie, which spoils that token alone."""
    got, want = _logits(llm, model, ids, lora, steps)
    return (got - want).norm(dim=1) / want.norm(dim=1)


def _logits(llm, model, ids, lora, steps):
    runner, prompt, decoded = llm._runtime.runner, [], []

    def add_prompt(readout, job, start, logits, add=Readout.add_prompt):
        prompt.append(logits[:, :vocabulary].cpu().clone())
        add(readout, job, start, logits)

    def decode(*arguments, step=runner.decode):
        results = step(*arguments)
        decoded.append(results[0][0, :vocabulary].cpu().clone())
        return results

    vocabulary, count = (
        model.config.get_text_config().vocab_size,
        {"min_new_tokens": steps + 1, "max_new_tokens": steps + 1},
    )
    with mock.patch.object(runner, "decode", decode), mock.patch.object(Readout, "add_prompt", add_prompt):
        done = llm.generate(ids, **pocket.GREEDY, **count, echo=True, logprobs=1, lora=lora)
    return torch.cat([*prompt, torch.stack(decoded[:steps])]), oracle.logits(
        model, ids + done.token_ids[-steps - 1 : -1]
    )
