"""Shared beginnings: runs that are the same up to some step train that part once.

`timelines` says where two runs part, and `families` which runs those are.
The trunk leaves a checkpoint at that step (`branching`), once it has `proof` that one is enough.
"""
