"""The environments of the shipped recipes. Copy one to write your own."""

import random
import re
from typing import Any

Messages = list[dict[str, Any]]
Step = tuple[str, float, bool, dict[str, Any]]  # The reply, the reward, whether the episode is done, and what to log.


class GuessTheNumber:
    """The model finds a number from hints. Fewer guesses earn more."""

    def __init__(self, highest: int = 100) -> None:
        self.highest = highest

    def reset(self, row: dict[str, Any]) -> str:
        self.number, self.guesses = random.Random(row["seed"]).randint(1, self.highest), 0
        return f"I am thinking of a whole number from 1 to {self.highest}. Guess it. End each message with one guess."

    def step(self, messages: Messages) -> Step:
        self.guesses += 1
        if not (numbers := re.findall(r"\d{1,9}", messages[-1]["content"])):
            return "That has no number.", 0.0, False, {"acc": False}
        if (guess := int(numbers[-1])) == self.number:
            return "", 0.95 ** (self.guesses - 1), True, {"acc": True}
        return f"It is {'higher' if guess < self.number else 'lower'} than {guess}.", 0.0, False, {"acc": False}


class HiddenThing:
    """For the demo's model: it is asked for a colour, and is told of which thing only if it says "which"."""

    def reset(self, row: dict[str, Any]) -> str:
        self.thing, self.colour = row["prompt"][-1]["content"].split()[-1], row["ground_truth"]
        return "name the colour"

    def step(self, messages: Messages) -> Step:
        said = messages[-1]["content"].strip()
        if len(messages) == 2:
            has_asked = said == "which"
            return f"the {self.thing}" if has_asked else "say", 0.25 * has_asked, False, {"asked": has_asked}
        return "", 0.75 * (said == self.colour), True, {"acc": said == self.colour}
