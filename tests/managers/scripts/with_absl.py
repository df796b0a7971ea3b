from absl import app, flags
from seen import report

held = [
    flags.DEFINE_float("learning_rate", 0.1, ""),
    flags.DEFINE_bool("amp", True, ""),
    flags.DEFINE_multi_integer("sizes", [8], ""),
    flags.DEFINE_string("name", "plain", ""),
]
app.run(lambda _: report(**{each.name: each.value for each in held}))
