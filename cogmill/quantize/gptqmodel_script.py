"""The script that the quantizer's Python runs, in a scratch folder: `gptqmodel_script.py JOB.json`.

It imports nothing of cogmill. The libraries' output goes to stderr, and stdout gets a line for each finished layer.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any


def merged(model: str, adapter: str, vocabulary: int) -> str:
    """The folder of the model with the adapter's changes in its weights."""
    sys.modules["gptqmodel"] = None  # type: ignore[assignment]  # PEFT would ask for optimum if it saw this
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    base = AutoModelForCausalLM.from_pretrained(model, dtype="auto")
    if base.get_input_embeddings().num_embeddings != vocabulary:
        base.resize_token_embeddings(vocabulary)
    adapted = PeftModel.from_pretrained(base, adapter, torch_device="cpu", strict_adapter_check="error")
    adapted.merge_and_unload().save_pretrained("merged")
    AutoTokenizer.from_pretrained(model).save_pretrained("merged")
    del sys.modules["gptqmodel"]
    return str(Path("merged").absolute())


def main(job: dict[str, Any]) -> None:
    progress = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    folder = job["model"] if job["adapter"] is None else merged(job["model"], job["adapter"], job["vocabulary"])
    from gptqmodel import GPTQConfig, GPTQModel

    def report(layer_idx: int, submodule_finalized: bool) -> None:
        if submodule_finalized:
            print(layer_idx, file=progress, flush=True)

    config = GPTQConfig(
        bits=job["bits"],
        group_size=job["group_size"],
        desc_act=True,
        device=job["device"],
        offload_to_disk_path="offload",  # which the checkpoint records
    )
    model = GPTQModel.load(folder, config)
    model.layer_callback = report
    model.quantize([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in job["samples"]])
    model.save(job["output"])


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
