"""What a fused run saves against its nodes apart, by its timing or else by its estimate."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from math import inf
from typing import Literal, NamedTuple

from convgen.compiler.lowering.choice import Choice, Chooser
from convgen.compiler.lowering.piece import Piece
from convgen.compiler.lowering.ranking import bid_of
from convgen.errors import SpecError
from convgen.ir.reductions import GroupNorm

_A_TRIFLE_US = 1e-3
_NEARLY = 1.3  # how far an estimate may be off
# The tuner asks what is "nearly" cheapest too. Only tests and trials ask for the last two.
Fusing = Literal["cheapest", "nearly", "most", "none"]


class Offer(NamedTuple):
    piece: Piece
    saved: float
    timed: bool


def offers_for(fusions: Iterable[Piece], chooser: Chooser, fusing: Fusing) -> Mapping[str, list[Offer]]:
    """By their last nodes. No estimate takes a node from a fusion that was found fastest."""
    offers = [offer for piece in fusions if (offer := _offer(piece, chooser, fusing))]
    won = {node.name for offer in offers if offer.timed for node in offer.piece.nodes}
    by_end = defaultdict(list)
    for offer in offers:
        piece = offer.piece
        if offer.timed or not piece.task.is_fused or won.isdisjoint(node.name for node in piece.nodes):
            by_end[piece.name].append(offer)
    return by_end


def _offer(piece: Piece, chooser: Chooser, fusing: Fusing) -> Offer | None:
    try:
        choice = chooser(piece.task)
    except SpecError:  # no kernel takes it, or it was found faster apart
        return None
    if choice.timed:
        return Offer(piece, max(choice.saved_us, _A_TRIFLE_US), timed=True)
    if _overrules_a_timing(piece, choice, chooser):
        return None
    apart = sum(_estimate_us(part, chooser) for part in piece.parts) * (_NEARLY if fusing == "nearly" else 1)
    saved = apart - bid_of(piece.task, choice.family, choice.schedule).us
    if isinstance(piece.task.op, GroupNorm):  # only a neighbour is worth splitting it for
        return Offer(piece, max(0 if fusing == "most" else saved, _A_TRIFLE_US), timed=False)
    return Offer(piece, len(piece.nodes) - 1 if fusing == "most" else saved, timed=False)


def _overrules_a_timing(piece: Piece, fused: Choice, chooser: Chooser) -> bool:
    """Whether it takes a layer from the family that was found fastest for it."""
    with suppress(SpecError):
        choices = (chooser(part.task) for part in piece.parts)
        return any(each.timed and each.family is not fused.family for each in choices)
    return False


def _estimate_us(piece: Piece, chooser: Chooser) -> float:
    """Infinite if no kernel takes it."""
    try:
        choice = chooser(piece.task)
    except SpecError:
        return inf
    return bid_of(piece.task, choice.family, choice.schedule).us
