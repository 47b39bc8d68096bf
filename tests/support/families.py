"""Small random models of the families beyond Llama's, with awkward sizes, and transformers' answers for them."""

from unittest import mock

import peft
import torch
import transformers

from bench.families import CASES, GEMMA3, load, saved, write
from cogmill.engine.readout import Readout
from support import oracle, pocket

__all__ = ["CASES", "adapted", "errors", "load", "saved", "write", "write_multimodal"]


def write_multimodal(folder):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=oracle.SMALL | GEMMA3,
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    return saved(transformers.Gemma3ForConditionalGeneration(config), folder)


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
    runner, prompt, decoded = llm._runtime.runner, [], []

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
