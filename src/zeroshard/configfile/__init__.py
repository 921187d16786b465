"""DeepSpeed and Accelerate config files. docs/reference/config-files.md is the manual.

A file goes from text to a tree (`document`), through a table of keys (`deepspeed_keys`, `accelerate_keys`) to settings
and an account (`reader`), and ends as a `ConfigFile`, which travels in `Config.file`.
"""

from zeroshard.configfile.account import Account, Entry, Verdict
from zeroshard.configfile.own_keys import hand_on_options, handed_on_options, note_options, options_are_used
from zeroshard.configfile.reader import hand_on, handed_on, is_used, note_use, read, read_inline
from zeroshard.configfile.record import Arguments, ConfigFile, Launch
from zeroshard.configfile.sections import SCHEDULED_STEPS, apply_sections, follow

__all__ = [
    "SCHEDULED_STEPS",
    "Account",
    "Arguments",
    "ConfigFile",
    "Entry",
    "Launch",
    "Verdict",
    "apply_sections",
    "follow",
    "hand_on",
    "hand_on_options",
    "handed_on",
    "handed_on_options",
    "is_used",
    "note_options",
    "note_use",
    "options_are_used",
    "read",
    "read_inline",
]
