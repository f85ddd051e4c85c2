"""The demo task: synthetic review-like sentences, generated from templates. No person wrote them."""

import random
from functools import cache

import numpy as np

from flip.data.task import Split, Task
from flip.objectives import Classes

TRAIN_EXAMPLES = 12_000
EVALUATION_EXAMPLES = 1000

_THINGS = [
    "film",
    "novel",
    "hotel",
    "meal",
    "concert",
    "album",
    "camera",
    "show",
    "game",
    "lecture",
    "tour",
    "play",
]
_PARTS = [
    "ending",
    "design",
    "pace",
    "style",
    "opening",
    "quality",
    "sound",
    "detail",
    "finish",
    "atmosphere",
]
_DEGREES = ["", "", "quite ", "really ", "rather ", "truly ", "simply ", "mostly "]
_OPENINGS = [
    "",
    "",
    "honestly, ",
    "on the whole, ",
    "last week ",
    "to my surprise, ",
    "in the end ",
    "for me ",
]
_ADJECTIVES = (
    [
        "awful",
        "dull",
        "terrible",
        "boring",
        "clumsy",
        "poor",
        "dreadful",
        "weak",
        "messy",
        "tedious",
        "bland",
        "annoying",
    ],
    [
        "great",
        "lovely",
        "superb",
        "charming",
        "excellent",
        "wonderful",
        "brilliant",
        "delightful",
        "fine",
        "moving",
        "clever",
        "fresh",
    ],
)
_VERBS = (["hated", "regretted", "disliked", "resented"], ["loved", "enjoyed", "admired", "liked"])
_TEMPLATES = [
    "the {thing} was {degree}{adjective}",
    "i found the {part} of this {thing} {degree}{adjective}",
    "we {verb} the {thing}, and its {part} was {degree}{adjective}",
    "my friends {verb} the {part} of that {thing}",
    "the {part} was {opposite} at first, but the {thing} turned out {degree}{adjective}",
    "i expected something {opposite}, yet i {verb} the {thing}",
]


@cache
def load_demo() -> Task:
    """The same sentences every time, all different, so none is in both splits."""
    generator = random.Random(0)
    labelled: dict[str, int] = {}
    while len(labelled) < TRAIN_EXAMPLES + EVALUATION_EXAMPLES:
        label = generator.randrange(2)
        labelled[_sentence(generator, label)] = label
    whole = Split((list(labelled),), np.array(list(labelled.values())))
    train, evaluation = np.split(np.random.default_rng(0).permutation(len(whole)), [TRAIN_EXAMPLES])
    return Task(
        title="demo (synthetic reviews)",
        objective=Classes(("negative", "positive")),
        train=whole.select(train),
        evaluation={"": whole.select(evaluation)},
    )


def _sentence(generator: random.Random, label: int) -> str:
    pick = generator.choice
    body = pick(_TEMPLATES).format(
        thing=pick(_THINGS),
        part=pick(_PARTS),
        degree=pick(_DEGREES),
        adjective=pick(_ADJECTIVES[label]),
        opposite=pick(_ADJECTIVES[1 - label]),
        verb=pick(_VERBS[label]),
    )
    return f"{pick(_OPENINGS)}{body}."
