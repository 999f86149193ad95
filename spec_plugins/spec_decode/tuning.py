"""The numbers behind `draft_tokens="auto"`. They change the speed, and cannot change the output's distribution.

integration/benchmarks/fit_policy.py fits them on recorded acceptance. Costs are in plain steps of the target.
"""

LEARNING_RATE = 0.4  # of an acceptance estimator's bias
DECAY = 0.95  # of each moving average, at each observation
ACCEPTANCE_PRIOR_WEIGHT = 6  # how many observations a drafter's `expected_acceptance` counts as
COST_PRIOR_WEIGHT = 4  # and the same for declared costs
MIN_DOUBT = 0.04  # the least probability left for all tokens that a drafter did not propose
TAIL_SHARE = 0.1  # of the probability that a draw is wrong, added for the tokens that top-k or top-p have cut
NUM_ALTERNATIVES = 7  # runners-up that go into the tree beside each draw
GUESS_WORTH = 0.7  # of a step that a right guess saves, since the draft may end before it
BATCH_LAG = 24.0  # a request that leads the slowest by this many tokens, divided by the batch size, counts 1/e as much
BATCH_WORTH = 0.8  # of an accepted token in a large batch, whose passes go on until its slowest request ends
RETRY_SHARE = 0.015  # of the time, that may go into retrying what is not profitable
MAX_IDLE_ROUNDS = 16  # after which it is retried, unless that would take more than the share above
MAX_LONE_COST = 0.5  # the most that a token of the only drafter is taken to cost, since the user asked for it

# For a server. These are not fitted.
MIN_GAIN_UNDER_LOAD = 1.25  # that a costly drafter must promise, to pay for reading all that the target does
LIKELY_LENGTH = 128  # tokens that an answer is taken to go on for, at most
