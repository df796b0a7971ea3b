import tyro
from seen import report


def main(
    learning_rate: float = 0.1, amp: bool = True, sizes: tuple[int, ...] = (8,), name: str = "plain"
):
    report(**locals())


tyro.cli(main)
