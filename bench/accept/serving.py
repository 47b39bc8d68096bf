"""The main job: Cog's real server streams a quantized checkpoint with an adapter."""

from functools import partial

from bench import cog_client
from bench.accept.report import Run, require
from bench.fixtures import ANSWERS, HELLO, POCKET

_LORA = "lora-pirate"


def through_cog(run: Run) -> None:
    for model in ("gptq-4bit", "exl2-6.5bpw"):
        run.report.check(f"{model} with a LoRA", partial(_streams, run, model))


def _streams(run: Run, model: str) -> str:
    flags = "--model", POCKET / model, "--loras", POCKET / _LORA, "--device", run.device
    inputs = {"prompt": HELLO, "prompt_template": "{prompt}", "use_lora": True}
    with cog_client.cog_server(*flags, log=run.work / f"{model}.log") as server:

        def streamed(**settings: float) -> tuple[str, int]:
            *events, (_, final) = cog_client.events(server.url, inputs | settings)
            require(final["status"] == "succeeded", f"the prediction failed: {final.get('error')}")
            chunks = [data["chunk"] for name, data in events if name == "output"]
            return "".join(chunks), final["metrics"]["output_token_count"]

        text, _ = streamed(temperature=0, max_new_tokens=64)
        require(text.strip() == ANSWERS[HELLO][_LORA].strip(), f"it answered {text!r}")
        first, second = (streamed(seed=7, temperature=2, min_new_tokens=40, max_new_tokens=40) for _ in range(2))
        require(first == second and first[1] == 40, f"one seed and 40 tokens gave {first} and {second}")
    return f"it answered {text!r}, and a seed replayed"
