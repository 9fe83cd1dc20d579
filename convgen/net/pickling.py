"""A net pickles even where its source, such as a PyTorch module, does not."""

import io
import pickle
from functools import partial
from typing import NoReturn

from convgen.errors import SpecError
from convgen.net.twins import Compiled, Specialiser


class PicklesAlways:
    """A trial stops here. A source may hold the very net that asks whether that source pickles."""


def why_unpicklable(value: object) -> str:
    """Empty if it pickles."""

    class Trial(pickle.Pickler):
        def persistent_id(self, held: object) -> str | None:
            return "a net" if isinstance(held, PicklesAlways) else None

    try:
        Trial(io.BytesIO()).dump(value)
    except Exception as error:  # the value's own code runs here
        return repr(error)
    return ""


def picklable(specialiser: Specialiser[Compiled] | None) -> Specialiser[Compiled] | None:
    return partial(_refuse, cause) if (cause := why_unpicklable(specialiser)) else specialiser


def _refuse(cause: str, shapes: object) -> NoReturn:
    raise SpecError(
        f"it was pickled without its module, which does not pickle ({cause}); compile a net for this size"
    )
