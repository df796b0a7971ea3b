"""The config language: text in, an ordered plan of runs out. It runs none of the user's code."""

from dlk.config.expressions import Distribution
from dlk.config.names import safe_name, with_suffix
from dlk.config.overlays import Stage
from dlk.config.paths import BUDGET_KEYS, INCIDENTAL_KEYS, VARIANT, kind_of
from dlk.config.plan import Plan, load_plan
from dlk.config.presets import list_presets
from dlk.config.runs import PlannedRun, save_dir_of
from dlk.config.sections import Plugin, Section

__all__ = [
    "BUDGET_KEYS",
    "INCIDENTAL_KEYS",
    "VARIANT",
    "Distribution",
    "Plan",
    "PlannedRun",
    "Plugin",
    "Section",
    "Stage",
    "kind_of",
    "list_presets",
    "load_plan",
    "safe_name",
    "save_dir_of",
    "with_suffix",
]
