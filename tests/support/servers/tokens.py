"""Prompts, and comparing what two servers made of them.

An answer has a step for each token: the token, its log-probability, and that of the runner-up.
"""

import random

VOCABULARY, STEPS = 512, 6


def prompts(*lengths):
    draw = random.Random(0)
    return [[draw.randrange(3, VOCABULARY) for _ in range(length)] for length in lengths]


def resumed(asked, answers):
    """For each step, the prompt with the tokens before that step, and the step as its answer."""
    pairs = zip(asked, answers, strict=True)
    steps = [(prompt, answer, at) for prompt, answer in pairs for at in range(len(answer))]
    longer = [prompt + [step[0] for step in answer[:at]] for prompt, answer, at in steps]
    return longer, [[answer[at]] for _, answer, at in steps]


def assert_same_tokens(answers, stock, tolerance, least_share=0.5):
    """The fused norm rounds at other points, so an answer may part from stock's at a near tie."""
    same = 0
    for ours, theirs in zip(answers, stock, strict=True):
        for (token, odds, _), (wanted, best, second) in zip(ours, theirs, strict=True):
            assert abs(odds - best) <= tolerance, (ours, theirs)
            if token != wanted:
                assert best - second <= tolerance, (ours, theirs)
                break
            same += 1
    assert same >= least_share * sum(map(len, stock)), (answers, stock)
