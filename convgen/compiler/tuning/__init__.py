"""The schedules that `convgen tune` found fastest, for `build` and `compile` to use."""

from convgen.compiler.tuning.entries import APART, Entry, Tuning
from convgen.compiler.tuning.file import add_entry, read_for_update, read_tuning, tuning_path, write_tuning
from convgen.compiler.tuning.key import TaskKey, has_key, key_of

__all__ = [
    "APART",
    "Entry",
    "TaskKey",
    "Tuning",
    "add_entry",
    "has_key",
    "key_of",
    "read_for_update",
    "read_tuning",
    "tuning_path",
    "write_tuning",
]
