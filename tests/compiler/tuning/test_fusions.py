"""Entries for fused tasks and for named sizes, and how grouping obeys them."""

import shutil
from dataclasses import asdict
from pathlib import Path

from benchmarks.layers import with_open_axes
from convgen.compiler.lowering import pricing
from convgen.compiler.lowering.choice import choose
from convgen.compiler.lowering.lower import fusions_in
from convgen.compiler.tuning import APART, Entry, Tuning, add_entry, key_of, read_tuning, write_tuning
from tests.compiler.tuning.support import entries_for, outcome, saved
from tests.support import conv, lowered, spec_of

FILE = Path("tiny.tuning.json")
PAIR = spec_of((2, 32, 9, 11), conv(64, 1, name="a", activation="relu"), conv(32, 1, name="b"))


def entry_for(spec, *layers, family=None, saved_us=1):
    (piece,) = (each for each in fusions_in(lowered(spec)) if each.layers == layers)
    choice = choose(piece.task)
    won = {"family": family or choice.family.name, "schedule": {} if family else asdict(choice.schedule)}
    notes = {"layer": piece.name, "card": "none", "us": 1, "apart_us": 1 + saved_us, "untuned_us": None}
    return Entry(**key_of(piece.task)._asdict(), **won, **notes)


def cut(spec, *entries):
    """The layers of each group that the file chose for, and why each other entry was not used."""
    write_tuning(FILE, Tuning(entries))
    tuned, unused = outcome(saved(spec))
    return [group.layers for group in tuned.values()], unused


def test_apart_overrules_an_estimate_that_fuses():
    assert len(lowered(PAIR).tasks) == 1
    parts = entries_for(saved(PAIR), family="direct")
    assert cut(PAIR, *parts, entry_for(PAIR, "a", "b", family=APART)) == ([("a",), ("b",)], [])
    assert cut(PAIR, *parts, entry_for(PAIR, "a", "b")) == (
        [("a", "b")],
        ["its layer is fused with others"] * 2,
    )


def test_a_timed_fusion_overrules_an_estimate_that_does_not(monkeypatch):
    monkeypatch.setattr(pricing, "_estimate_us", lambda part, chooser: 0)
    assert len(lowered(PAIR).tasks) == 2
    assert cut(PAIR, entry_for(PAIR, "a", "b")) == ([("a", "b")], [])


def test_of_two_fusions_that_share_a_layer_the_timed_or_the_larger_saving_wins():
    spec = {**PAIR, "layers": [*PAIR["layers"], conv(48, 1, name="c")]}
    first, second = entry_for(spec, "a", "b", saved_us=0.01), entry_for(spec, "b", "c", saved_us=0.02)
    assert cut(spec, first) == ([("a", "b")], []) and cut(spec, second) == ([("b", "c")], [])
    assert cut(spec, first, second) == ([("b", "c")], ["another grouping of its layers saves more"])


def test_a_stale_fused_entry_misses_and_says_why():
    entry = entry_for(PAIR, "a", "b")
    other = {**PAIR, "layers": [PAIR["layers"][0], conv(32, 1, name="b", bias=False)]}
    assert cut(other, entry) == ([], ["""its stage 2 epilogue is ["bias"], and 'b' has []"""])
    assert cut(PAIR, entry.model_copy(update={"family": "stem"})) == ([], ["stem does not fuse such layers"])


def test_named_sizes_have_an_entry_of_their_own():
    fixed = spec_of((2, 16, 6, 6), conv(24, 3, name="dense"))
    named = with_open_axes(fixed)

    def family_for(spec):
        return outcome(saved(spec))[0]["dense"].family

    add_entry(FILE, *entries_for(saved(fixed)))
    assert family_for(named) == "implicit_gemm"
    add_entry(FILE, *entries_for(saved(named), family="direct"))
    assert (family_for(fixed), family_for(named)) == ("implicit_gemm", "direct")
    assert outcome(saved(fixed))[1] == ["it was tuned with named sizes"]


def test_the_keys_that_version_3_first_wrote_still_find_their_groups():
    shutil.copytree(Path(__file__).with_name("version_3"), ".", dirs_exist_ok=True)
    tuned, unused = outcome("fusions.toml")
    assert [group.layers for group in tuned.values()] == [("before", "prologue"), ("square",)]
    assert unused == ["it was tuned with named sizes"]
    entries = read_tuning(Path(), "fusions").entries
    write_tuning(FILE, Tuning(entries))
    assert read_tuning(Path(), "tiny").entries == entries
