"""Print a narrower domain for `distill`: 500 messages to a shop's support desk, from a few lists of parts."""

import random
from itertools import product

PRODUCTS = """
kettle, desk lamp, backpack, office chair, pair of headphones, rain jacket, blender, yoga mat, wristwatch, bookshelf,
frying pan, tent, keyboard, baby stroller, electric toothbrush, bicycle helmet, coffee grinder, duvet, garden hose,
phone case, pair of running shoes, suitcase, vacuum cleaner, board game, mirror
"""
PROBLEMS = (
    "arrived damaged",
    "has not arrived after three weeks",
    "is the wrong colour",
    "was charged to my card twice",
    "is missing a part",
    "broke after two days",
    "was delivered to my old address",
    "looks used",
)
WISHES = (
    "I want a refund.",
    "Can you send another?",
    "What should I do?",
    "Please call me.",
    "This is the second time.",
)

if __name__ == "__main__":
    generator = random.Random(0)
    for item, problem, wish in generator.sample(list(product(PRODUCTS.split(","), PROBLEMS, WISHES)), 500):
        message = f"The {item.strip()} from order {generator.randrange(10000, 99999)} {problem}. {wish}"
        print(f'Write the support desk\'s reply to this customer: "{message}"')
