"""Write configs/samples/customers.csv: invented customers, in the columns of a real table."""

import csv
import datetime
import math
import random
from pathlib import Path

PLANS = {"basic": 0.9, "plus": 0.0, "family": -1.1}


def customer(number: int, chance: random.Random) -> dict[str, object]:
    plan = chance.choice(list(PLANS))
    days = chance.randrange(1500)
    bill = round(chance.lognormvariate(3.8, 0.4), 2)
    calls = min(int(chance.expovariate(0.5)), 12)
    autopay = chance.random() < 0.5
    risk = PLANS[plan] + days / 500 + (bill - 45) / 20 + 0.6 * calls - 1.2 * autopay - 2.6
    return {
        "customer_id": 1000 + number,
        "joined": datetime.date(2021, 1, 1) + datetime.timedelta(days),
        "plan": plan,
        "age": chance.randrange(18, 80) if chance.random() > 0.1 else "",
        "monthly_bill": bill,
        "support_calls": calls,
        "autopay": "yes" if autopay else "no",
        "outcome": "left" if chance.random() < 1 / (1 + math.exp(-2.5 * risk)) else "stayed",
    }


def main() -> None:
    chance = random.Random(0)
    rows = [customer(number, chance) for number in range(400)]
    path = Path(__file__).parent.parent / "configs" / "samples" / "customers.csv"
    path.parent.mkdir(exist_ok=True)
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    main()
