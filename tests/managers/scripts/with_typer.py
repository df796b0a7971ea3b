import typer
from seen import report

SIZES = [8]


def main(
    learning_rate: float = 0.1, amp: bool = True, sizes: list[int] = SIZES, name: str = "plain"
):
    report(**locals())


typer.run(main)
