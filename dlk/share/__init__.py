"""Shared beginnings: runs that are the same up to some step train that part once.

`schedules` says where two runs part, and `families` which runs those are. The trunk leaves a
checkpoint at that step (`branching`), unless its `guard` finds that one would not be enough.
"""
