"""Small random models of the families beyond Llama's, with awkward sizes, and transformers' answers for them."""

import shutil
from unittest import mock

import peft
import torch
import transformers

from cogmill.engine.readout import Readout
from support import oracle, pocket

_GEMMA = {"head_dim": 40, "query_pre_attn_scalar": 23, "sliding_window": 3}
_CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
_GEMMA3 = _GEMMA | {
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
    },
}
_LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + n / 20 for n in range(9)],
    "long_factor": [1.0 + n for n in range(9)],
}
_QWEN_MOE = {"moe_intermediate_size": 72, "num_experts": 5, "use_sliding_window": True, "sliding_window": 3}
CASES = {
    "gemma2": ("Gemma2", _GEMMA | _CAPS),
    "gemma2, head size 256, no caps": ("Gemma2", _GEMMA | dict.fromkeys(_CAPS) | {"head_dim": 256, "vocab_size": 650}),
    "gemma3": ("Gemma3", _GEMMA3),
    "phi3": ("Phi3", {"sliding_window": 3, "pad_token_id": 0}),
    "phi4-mini": (
        "Phi3",
        {
            "rope_parameters": _LONGROPE,
            "original_max_position_embeddings": 4,
            "tie_word_embeddings": True,
            "pad_token_id": 0,
        },
    ),
    "mixtral": ("Mixtral", {"num_local_experts": 3, "sliding_window": 3}),
    "qwen2moe": ("Qwen2Moe", _QWEN_MOE | {"num_experts_per_tok": 2, "shared_expert_intermediate_size": 136}),
    "qwen3moe": ("Qwen3Moe", _QWEN_MOE | {"num_experts_per_tok": 3, "norm_topk_prob": True, "mlp_only_layers": [0]}),
}


def write(folder, case, dtype=None, **changes):
    """Returns the model in float32, with exactly the values that were saved."""
    family, settings = CASES[case]
    config = getattr(transformers, f"{family}TextConfig" if family == "Gemma3" else f"{family}Config")
    model = getattr(transformers, f"{family}ForCausalLM")(config(**oracle.SMALL | settings | changes))
    return saved(model, folder, dtype)


def write_multimodal(folder):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=oracle.SMALL | _GEMMA3,
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    return saved(transformers.Gemma3ForConditionalGeneration(config), folder)


def saved(model, folder, dtype=None):
    gemma = model.config.model_type.startswith("gemma")  # its norms are stored less 1
    for name, parameter in model.named_parameters():
        noise = torch.randn_like(parameter)
        parameter.data = 0.2 * noise + (not gemma) if "norm" in name else 0.1 * noise
    model.to(dtype or (torch.bfloat16 if gemma else torch.float16)).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(pocket.POCKET / "fp16" / name, folder)
    return load(folder)


def load(folder):
    options = {"dtype": torch.float32, "attn_implementation": "eager"}  # the only one with a soft cap
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).eval()


def adapted(base, folder, **settings):
    """The model in `base` with a new adapter, saved in `folder`. By default it is on all that may have one."""
    model = load(base)
    linears = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    targets = [name for name in linears if name.endswith("_proj")]  # experts are not modules of their own
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": targets, **settings}))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = (parameter.data + 0.05 * torch.randn_like(parameter)).half().float()
    model.save_pretrained(folder)
    return model.eval()


def errors(llm, model, ids, lora=None, steps=3):
    """Of the logits for a prompt, and of those in the decode steps that follow it."""
    runner, prompt, decoded = llm._runtime._runner, [], []

    def add_prompt(readout, job, start, logits, add=Readout.add_prompt):
        prompt.append(logits[:, :vocabulary].cpu().clone())
        add(readout, job, start, logits)

    def decode(*arguments, step=runner.decode):
        results = step(*arguments)
        decoded.append(results[0][0, :vocabulary].cpu().clone())
        return results

    vocabulary, count = model.config.vocab_size, {"min_new_tokens": steps + 1, "max_new_tokens": steps + 1}
    with mock.patch.object(runner, "decode", decode), mock.patch.object(Readout, "add_prompt", add_prompt):
        done = llm.generate(ids, **pocket.GREEDY, **count, echo=True, logprobs=1, lora=lora)
    want = oracle.logits(model, ids + done.token_ids[-steps - 1 : -1]).split(len(ids))
    return pocket.error(torch.cat(prompt), want[0]), pocket.error(torch.stack(decoded[:steps]), want[1])
