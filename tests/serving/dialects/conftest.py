import pytest
from support import tool_models

from cogmill import LLM


@pytest.fixture(scope="session")
def hermes(tmp_path_factory):
    """The pocket model under a template that has thoughts and tools."""
    with LLM(tool_models.folder("hermes", tmp_path_factory.mktemp("hermes")), device="cpu", max_seq_len=2048) as loaded:
        yield loaded


@pytest.fixture
def prompts(hermes, monkeypatch):
    """The prompts that the engine is given, as text."""
    seen, submit = [], LLM.submit

    def watched(llm, request, *others):
        seen.append(hermes.detokenize(request.ids, special=True))
        return submit(llm, request, *others)

    monkeypatch.setattr(LLM, "submit", watched)
    return seen
