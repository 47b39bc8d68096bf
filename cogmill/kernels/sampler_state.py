"""Each running sequence's sampling parameters and history, as the sampling kernels read them."""

from dataclasses import dataclass

from torch import Tensor

from cogmill import options

FAILED = -1  # in place of a token, for a row whose logits hold NaN or leave nothing to draw
NEVER = 2**31 - 1
MAX_DRAFTS = options.MAX_DRAFTS

FLOATS, INTS = 6, 4
# The columns of `float_params` and of `int_params`. A top_k of 0 is none, and the noise's key takes two words.
TEMPERATURE, TOP_P, LOG_MIN_P, REPETITION_PENALTY, PRESENCE_PENALTY, FREQUENCY_PENALTY = range(FLOATS)
TOP_K, REPETITION_RANGE, KEY_LOW, KEY_HIGH = range(INTS)


@dataclass(frozen=True)
class SamplerState:
    """One row for each seq_id, which a sequence keeps while it runs."""

    float_params: Tensor  # float32 [sequences, FLOATS]
    int_params: Tensor  # int32 [sequences, INTS]
    bias: Tensor  # float32 [sequences, vocabulary]
    min_position: Tensor  # int32 [sequences, vocabulary]: the first position at which each token may be drawn
    last_seen: Tensor  # int32 [sequences, vocabulary]: the position where each last stood, or -1
    counts: Tensor  # float32 [sequences, vocabulary]: how often each was drawn
    last_token: Tensor  # int32 [sequences]: where the next step reads its input, without the host
    drafts: Tensor  # int32 [sequences, 1 + MAX_DRAFTS]: from column 1 on, this step's; no part of the history
