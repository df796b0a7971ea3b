"""The config language: text in, an ordered plan of runs out. It runs none of the user's code."""

from dlk.config.blocks import is_import_path
from dlk.config.expressions import Distribution
from dlk.config.formulas import compute, deferred_text, paths_in
from dlk.config.links import with_value
from dlk.config.names import safe_name, with_suffix
from dlk.config.node import value_at
from dlk.config.overlays import Stage
from dlk.config.paths import BUDGET_KEYS, INCIDENTAL_KEYS, MODULE_KINDS, VARIANT, kind_at, kind_of
from dlk.config.plan import Plan, collector_paused, load_plan
from dlk.config.read import list_presets
from dlk.config.requirement import Requirement
from dlk.config.runs import PlannedRun, leaves, save_dir_of
from dlk.config.saved import is_lineage
from dlk.config.sections import Plugin, Section
