"""Classifiers that see one text of each task, such as its prompt, and try to name its answer."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from itertools import pairwise

import numpy as np

MAX_FEATURES = 5000
NEIGHBOURS = 3
FOLDS = 5
MAX_CHOICES = 20
MAX_CHARACTERS = 20_000
_TOKEN = re.compile(r"((?:(?<![\w-])-)?\d{1,15}(?:\.\d+)?)|([^\W\d_]+)")


def nearest_neighbours(texts: Sequence[str], answers: Sequence[Hashable]) -> float:
    """Leave-one-out success of 3 nearest neighbours, on the texts' words and numbers."""
    features = _features(texts)
    squares = (features**2).sum(1)
    distances = squares[:, None] + squares - 2 * features @ features.T
    np.fill_diagonal(distances, np.inf)
    ranked = np.argsort(distances.round(6), axis=1, kind="stable")
    nearest = ranked[:, : min(NEIGHBOURS, len(texts) - 1)]
    votes = [Counter(answers[index] for index in row).most_common(1) for row in nearest]
    return sum(bool(v) and v[0][0] == a for v, a in zip(votes, answers, strict=True)) / len(texts)


def decision_tree(texts: Sequence[str], answers: Sequence[Hashable]) -> tuple[float, str]:
    """Cross-validated success of a small tree, and the first cue that it uses.

    It finds the one telling detail among many others, which neighbours miss.
    """
    from sklearn.feature_extraction import DictVectorizer
    from sklearn.model_selection import KFold, cross_val_predict
    from sklearn.tree import DecisionTreeClassifier

    classes = {answer: index for index, answer in enumerate(dict.fromkeys(answers))}
    if not 1 < len(classes) <= min(MAX_CHOICES, len(texts) / 4):
        return 0.0, ""
    names = DictVectorizer(dtype=np.float32)
    features, wanted = names.fit_transform(map(_cues, texts)), [classes[a] for a in answers]
    features.indices, features.indptr = (
        a.astype(np.int32) for a in (features.indices, features.indptr)
    )
    tree = DecisionTreeClassifier(
        max_leaf_nodes=3 * len(classes), min_samples_leaf=2, random_state=0
    )
    predicted = cross_val_predict(
        tree, features, wanted, cv=KFold(FOLDS, shuffle=True, random_state=0)
    )
    cue = names.feature_names_[tree.fit(features, wanted).feature_importances_.argmax()]
    return float(np.mean(predicted == wanted)), cue


def _cues(text: str) -> dict[str, float]:
    """Words, marks and spacing as they are written, and the size and the digits of numbers."""
    text = text[:MAX_CHARACTERS]
    pieces = re.findall(r"[^\W\d_]+|\d+|\s{2,}|[^\w ]|_", text)
    cues = {f"the text {piece!r}": 1.0 for piece in pieces}
    cues |= {f"the text {' '.join(pair)!r}": 1.0 for pair in pairwise(pieces)}
    cues |= {"its length": len(text), f"its ending in {text[-1:]!r}": 1}
    for place, written in enumerate(re.findall(r"\d{1,15}(?:\.\d+)?", text)[:20], 1):
        number = written.partition(".")[0]
        cues[f"the size of number {place}"] = float(written)
        cues[f"number {place} ending in {number[-1]}"] = 1
        for divisor in (2, 3, 4):
            cues[f"the remainder of number {place} by {divisor}"] = int(number) % divisor
    return cues


def _features(texts: Sequence[str]) -> np.ndarray:
    """Words are 0 or 1; numbers are scaled to [0, 1]. Both are told apart by their line's name."""
    columns: dict[Hashable, dict[int, float]] = defaultdict(dict)
    for row, whole in enumerate(texts):
        for line in whole[:MAX_CHARACTERS].casefold().splitlines():
            name, _, text = (
                line.partition(": ") if re.match(r"[\w ]{1,60}: ", line) else ("", "", line)
            )
            tokens = _TOKEN.findall(text)
            for place, number in enumerate(number for number, _ in tokens if number):
                columns[name, place][row] = float(number)
            for number, word in tokens:  # a number can be a code, which only equals or differs
                columns[name, number or word][row] = 1.0
    shared = sorted((cells for cells in columns.values() if len(cells) > 1), key=len, reverse=True)
    features = np.zeros((len(texts), len(shared[:MAX_FEATURES])))
    for index, cells in enumerate(shared[:MAX_FEATURES]):
        features[list(cells), index] = list(cells.values())
    return (features - features.min(0)) / np.maximum(np.ptp(features, axis=0), 1e-12)
