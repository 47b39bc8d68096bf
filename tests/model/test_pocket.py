"""Checkpoints from the real quantizers give the oracles' answers and logits."""

import pytest
from support import pocket
from support.pocket import ANSWERS, GREEDY


@pytest.fixture(scope="module", params=pocket.MODELS)
def loaded(request, device):
    with pocket.load(request.param, device=device) as llm:
        yield request.param, llm


@pytest.mark.parametrize("lora", [None, *pocket.LORAS])
def test_logits(loaded, lora):
    ids, want = pocket.expected(loaded[0], lora)
    assert pocket.error(loaded[1].logits(ids, lora), want) < 0.01


def test_answers_from_all_adapters_in_one_batch(loaded):
    streams = [
        (text, loaded[1].stream(prompt, **GREEDY, lora=None if lora == "base" else lora))
        for prompt, answers in ANSWERS.items()
        for lora, text in answers.items()
    ]
    assert [stream.result().text for _, stream in streams] == [text for text, _ in streams]


@pytest.mark.parametrize("lora", [None, "lora-robot"])
def test_decode_steps_give_the_logits_of_a_prompt(loaded, lora):
    llm = loaded[1]
    done = llm.generate(
        pocket.STORY, seed=3, temperature=1, min_new_tokens=90, max_new_tokens=90, logprobs=5, lora=lora
    )
    want = llm.logits(llm.tokenize(pocket.STORY) + done.token_ids, lora).log_softmax(1)[done.prompt_tokens - 1 :]
    pairs = [
        (other.logprob, float(row[other.id]))
        for token, row in zip(done.logprobs, want, strict=False)
        for other in token.top
    ]
    assert pocket.error(*want.new_tensor(pairs).T) < 0.01
