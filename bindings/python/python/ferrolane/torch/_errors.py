"""Ferrolane's errors as PyTorch's."""

import re
from collections.abc import Sequence

from torch.distributed import DistBackendError

from .. import Error

# What follows this in a message is the text of another rank's exception.
QUOTE = "it has ended with "

_RANKS = re.compile(r"\branks? \d+(, \d+)*")


def translate(error: Error, ranks: Sequence[int]) -> Exception:
    """Names the ranks by their global numbers, which `ranks` lists for a subgroup."""

    def globally(number: re.Match[str]) -> str:
        return str(ranks[int(number[0])]) if int(number[0]) < len(ranks) else number[0]

    own, *quoted = str(error).partition(QUOTE)
    own = _RANKS.sub(lambda named: re.sub(r"\d+", globally, named[0]), own)
    translated: Exception = DistBackendError("".join([own, *quoted]))
    translated.__cause__ = error
    return translated
