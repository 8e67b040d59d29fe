"""What the pictures in a step's prefills add to its inputs. T counts tokens."""

from typing import NamedTuple

from torch import Tensor

from vllm_npu_spec.ops.span import Layout


class Embedded(NamedTuple):
    rows: list[Tensor]  # of the encoder's outputs, in the order of the tokens
    mask: Tensor  # [T] bool, on the host: the tokens that they stand for


class LaterKeys(NamedTuple):
    """Each picture backwards, so that causal attention gives a token the ones after it."""

    queries: Tensor  # among the T tokens
    keys: Tensor  # for each of those, the next token
    layout: Layout


class Media(NamedTuple):
    own: Embedded
    ahead: Embedded | None  # one token later, for a head that reads them
    rotary: Tensor | None  # [3, the prefills' tokens], under M-RoPE
    later_keys: LaterKeys | None  # if a picture's tokens all attend to each other
