"""Decide when a drafter reads a cheaper drafter's guess. Where the guess holds, one step gives it several tokens."""

from spec_plugins.spec_decode import tuning
from spec_plugins.spec_decode.drafter_slot import DrafterSlot
from spec_plugins.spec_decode.tree import Node


def is_profitable(reader: DrafterSlot, probability: float, helper: DrafterSlot | None = None) -> bool:
    """Return whether a guess that holds with `probability`, or `helper`'s token after it, saves `reader` time."""
    saved = tuning.GUESS_WORTH * probability * reader.declared.cost
    cost = reader.declared.guess_cost
    if helper is not None:
        saved *= helper.acceptance.value
        cost += helper.token_cost
    return saved > cost


def best_guess(reader: DrafterSlot, tip: Node, max_tokens: int) -> list[int]:
    """Return the profitable part of the likeliest chain below `tip`."""
    guess: list[int] = []
    probability = 1.0
    for node, given_parent in tip.likeliest_chain():
        probability *= given_parent
        if len(guess) == max_tokens or not is_profitable(reader, probability):
            break
        guess.append(node.token)
    return guess
