"""The Cog predictor.

Cog reads this signature without running it. Keep every default, bound and description a plain literal, and write
optional inputs as `Optional[...]`: it silently drops or misreads anything else. Its command line parses a union as the
first member, so a list goes before `str`.
"""

from typing import Optional

import cog
from cog import BasePredictor, ConcatenateIterator, Input

from cogmill.serving.cog import bridge


class Predictor(BasePredictor):
    def setup(self, weights: Optional[str] = None) -> None:
        self.predictions = bridge.start(weights)

    def healthcheck(self) -> bool:
        return self.predictions.llm.healthy

    @cog.streaming
    async def predict(
        self,
        prompt: str = Input(
            description="Text for the model. Its chat template is applied, unless the text is already formatted.",
            default="""USER: Hello, who are you?
ASSISTANT:""",
        ),
        temperature: float = Input(description="Randomness. 0 picks the likeliest token.", default=0.5, ge=0, le=5),
        top_p: float = Input(description="Keep the likeliest tokens up to this probability.", default=1.0, ge=0, le=1),
        top_k: int = Input(description="Keep this many likeliest tokens. 0 or -1 keeps all.", default=20, ge=-1),
        repetition_penalty: float = Input(
            description="1 is none; more repeats less. Try 1.15 for role play.", default=1.0, ge=0.01, le=5
        ),
        max_new_tokens: int = Input(description="The most tokens to generate.", default=1024, ge=1),
        min_new_tokens: int = Input(description="Nothing ends the text sooner. 0 or -1 is off.", default=0, ge=-1),
        seed: int = Input(description="-1 picks one at random and reports it.", default=-1, ge=-1, le=4294967295),
        use_lora: bool = Input(description="Apply the only adapter.", default=False),
        lora: Optional[str] = Input(description="The name of the adapter to apply.", default=None),
        lora_scale: float = Input(description="A multiplier on the adapter.", default=1.0, ge=-10, le=10),
        system_prompt: Optional[str] = Input(description="Instructions placed before the prompt.", default=None),
        prompt_template: Optional[str] = Input(
            description="A format with {prompt} and {system_prompt}, used in place of the chat template.", default=None
        ),
        messages: Optional[list[dict]] = Input(description="A conversation, used in place of prompt.", default=None),
        stop_sequences: list[str] | str = Input(description="A list, or one comma-separated string.", default=""),
        max_tokens: Optional[int] = Input(description="Another name for max_new_tokens.", default=None, ge=1),
        min_tokens: Optional[int] = Input(description="Another name for min_new_tokens.", default=None, ge=-1),
        min_p: float = Input(description="Drop tokens below this share of the top one.", default=0.0, ge=0, le=1),
        presence_penalty: float = Input(description="Taken off each token already used.", default=0.0, ge=-2, le=2),
        frequency_penalty: float = Input(description="Taken off a token for each use.", default=0.0, ge=-2, le=2),
        replicate_weights: Optional[str] = Input(
            description="An adapter to fetch and apply: the URL of a zip or tar, or a Hugging Face id.", default=None
        ),
        json_schema: Optional[str] = Input(description="A JSON schema, as text, for the answer.", default=None),
        regex: Optional[str] = Input(description="A pattern that the whole answer must match.", default=None),
        enable_thinking: Optional[bool] = Input(
            description="Whether a model that can think first does so. Its chat template has the default.", default=None
        ),
        cache_salt: Optional[str] = Input(
            description="A secret of yours. Predictions with the same one reuse the work on a shared prefix.",
            default=None,
        ),
        tools: list[dict] | str = Input(
            description="Functions that the model may call, as OpenAI defines them: a list, or its JSON.", default=""
        ),
        tool_choice: Optional[str] = Input(description="auto, none, required or a tool's name.", default=None),
        choices: list[str] | str = Input(description="The answers that are allowed: a list, or its JSON.", default=""),
        stop: list[str] | str = Input(description="A list, or one whole string, that ends the text.", default=""),
    ) -> ConcatenateIterator[str]:
        inputs = {name: value for name, value in locals().items() if name != "self"}
        return bridge.predict(self.predictions, inputs, self.record_metric)
