import fire
from seen import report


def main(learning_rate=0.1, amp=True, sizes=(8,), name="plain"):
    report(**locals())


fire.Fire(main)
