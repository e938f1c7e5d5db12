"""The prompts. Their texts are model-written, and the people and firms in them are made up."""

from __future__ import annotations

from itertools import product
from typing import Any

Conversation = list[dict[str, str]]

OLD_FILE = """\
import csv
from collections import Counter


def read_orders(path):
    with open(path, newline="") as file:
        rows = list(csv.DictReader(file))
    print("read", len(rows), "orders")
    return rows


def total_price(orders):
    total = 0
    for order in orders:
        total += int(order["quantity"]) * float(order["price"])
    return round(total, 2)


def best_sellers(orders, count=3):
    sold = Counter()
    for order in orders:
        sold[order["product"]] += int(order["quantity"])
    return sold.most_common(count)


def by_country(orders):
    groups = {}
    for order in orders:
        groups.setdefault(order["country"], []).append(order)
    return groups


def report(path):
    orders = read_orders(path)
    lines = [f"Total: {total_price(orders)}"]
    for country, group in sorted(by_country(orders).items()):
        lines.append(f"{country}: {total_price(group)}")
    for product, quantity in best_sellers(orders):
        lines.append(f"{product}: {quantity} sold")
    return lines
"""
NEW_FILE = (
    OLD_FILE.replace('    print("read", len(rows), "orders")\n', "")
    .replace("count=3):", "count=10):")
    .replace("(path)\n    lines", '(path)\n    if not orders:\n        return ["No orders"]\n    lines')
)
# Told to make those edits, the 1.7B makes others. So it is given the edited file to copy, which no draft gets to see.
EDIT = f"```python\n{NEW_FILE}```\n\nCopy this file exactly, and write nothing else."

ORDER_SCHEMA: dict[str, Any] = {
    "type": "object",
    "properties": {
        "company_name": {"type": "string"},
        "product_name": {"type": "string"},
        "quantity": {"type": "integer"},
        "delivery_city": {"type": "string"},
        "payment_method": {"enum": ["credit_card", "bank_transfer", "cash"]},
        "is_urgent": {"type": "boolean"},
    },
    "additionalProperties": False,
}
ORDER_SCHEMA["required"] = list(ORDER_SCHEMA["properties"])
ORDERS = [
    "Harbour Bakery needs 40 flour sacks in Porto by tonight, it is urgent. They will pay by bank transfer.",
    "Please send 12 office chairs to Blue Fern Studio in Leeds. No hurry. Card details to follow.",
    "This is Northgate Cycles, Oslo. We are out of brake cables and need 200 at once. Cash on delivery.",
    "Could Maple Row School in Toronto get 75 notebooks some time next month? We pay by transfer.",
    "Urgent: 3 water pumps for Dry Creek Farm near Perth, charged to our credit card.",
    "When convenient, deliver 18 table lamps to the Old Mill Hotel, Dublin. We will pay in cash.",
    "Silver Birch Clinic in Vienna orders 500 gloves, as soon as you can. Invoice us for a bank transfer.",
    "We at Red Kite Books would like 9 shelves for our shop in Boston, paid by card, whenever you have them.",
]

_TRIAGE = """You are the triage step of a support agent. For each ticket, reply with a JSON object with the keys \
"summary", "likely_cause", "next_steps" (a list of three strings) and "reply_to_customer"."""
_FAULTS = ("is very slow", "shows an error", "does not load", "logs me out")
_FEATURES = ("billing page", "photo upload", "search box")
_DEVICES = ("phone", "laptop", "tablet", "work computer", "desktop")


def user(text: str) -> Conversation:
    return [{"role": "user", "content": text}]


def extractions() -> list[Conversation]:
    return [user(f"Extract the order from this message as JSON.\n\n{order}") for order in ORDERS]


def agent_turns() -> list[Conversation]:
    """One step of an agent, on tickets that all differ."""
    tickets = [
        f"Ticket {4100 + 37 * index}: The {feature} {fault} on my {_DEVICES[index % len(_DEVICES)]}."
        for index, (fault, feature) in enumerate(product(_FAULTS, _FEATURES))
    ]
    return [[{"role": "system", "content": _TRIAGE}, *user(ticket)] for ticket in tickets]
