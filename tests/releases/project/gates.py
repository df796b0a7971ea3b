def gate(values):
    return values * values.sigmoid()
