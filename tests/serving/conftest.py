import pytest
from support import pocket


@pytest.fixture(scope="session")
def llm():
    """The pocket model with both adapters, and room for an answer that lasts as long as a test needs it to."""
    with pocket.load("gptq-4bit", max_seq_len=65536) as loaded:
        yield loaded
