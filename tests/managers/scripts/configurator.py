import ast
import sys

for word in sys.argv[1:]:
    key, value = word[2:].split("=")
    value = value if isinstance(globals()[key], str) else ast.literal_eval(value)
    assert type(value) is type(globals()[key])
    globals()[key] = value
