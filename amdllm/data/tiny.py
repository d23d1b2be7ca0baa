"""The demo's task: name the colour of a thing.

The four colours are equally frequent, so answers that ignore the question score 0.25 at best.
"""

from typing import Any

COLOUR_OF = {"banana": "yellow", "grass": "green", "sky": "blue", "tomato": "red"}
QUESTIONS = (
    "what colour is the {}",
    "which colour is the {}",
    "name the colour of the {}",
    "tell me the colour of the {}",
    "say the colour of the {}",
    "give the colour of the {}",
    "tell me what colour is the {}",
    "say which colour is the {}",
)
HELD_OUT_QUESTIONS = ("give me the colour of the {}",)

WORDS = sorted({*COLOUR_OF, *COLOUR_OF.values(), *" ".join(QUESTIONS).format(*[""] * len(QUESTIONS)).split()})


def rows(split: str) -> list[dict[str, Any]]:
    questions = QUESTIONS if split == "train" else HELD_OUT_QUESTIONS
    pairs = [(question.format(thing), colour) for question in questions for thing, colour in COLOUR_OF.items()]
    return [
        {
            "data_source": "amdllm/tiny",
            "prompt": [{"role": "user", "content": prompt}],
            "reward_model": {"style": "rule", "ground_truth": colour},
            "extra_info": {"index": index},
        }
        for index, (prompt, colour) in enumerate(pairs)
    ]
