"""One error for all that a graph holds and convgen does not take."""

import re
from collections.abc import Mapping, Sequence

from convgen.errors import SpecError
from convgen.ir.size import Undecided

# What a converter raises when a node's sizes, axes or ranks contradict each other, or it needs a number
# where there is a symbol.
MALFORMED = (ValueError, IndexError, TypeError, ArithmeticError, Undecided)
UNSUPPORTED = "this op is not supported"
_NAMES = 20
# What to do about a whole kind of op, by its names in ONNX and in ATen.
_ADVICE = {
    r"LSTM|GRU|RNN|Scan|Loop|(lstm|gru|rnn_\w+)\..*|mkldnn_rnn_layer|_cudnn_rnn": (
        "Recurrent layers and loops are not unrolled: compile one step, with its state as an input."
    ),
    r"If|cond": "For a branch on a computed value, work out both sides and choose with a where.",
    r"NonZero|Unique|Compress|nonzero|masked_select|_?unique.*": (
        "No size may depend on the data: keep every cell under a mask, or take a fixed number with topk."
    ),
    r"Random\w+|Bernoulli|Multinomial|rand.*|normal.*|multinomial": (
        "Draw random numbers outside the net, and pass them as an input."
    ),
    r"DFT|STFT|_?fft_.*|i?stft.*": (
        "A short Fourier transform is a convolution with sines and cosines; or pass the spectrum as an input."
    ),
}


class TooLarge(SpecError):
    """Ends the walk over a graph at once."""


def refuse(refusals: Mapping[tuple[str, str], Sequence[str]], remedy: str) -> None:
    """`refusals` has the names of the nodes, for each op and reason."""
    lines = [f"  {op!r:.80}: {reason} (at {_some(names)})" for (op, reason), names in refusals.items()]
    advice = [
        text for kind, text in _ADVICE.items() if any(re.fullmatch(kind, str(op)) for op, _ in refusals)
    ]
    if lines:
        raise SpecError("\n".join(["convgen cannot take these nodes:", *lines, " ".join([*advice, remedy])]))


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES} more" if len(names) > _NAMES else ""
    return ", ".join(f"{name!r:.120}" for name in names[:_NAMES]) + more
