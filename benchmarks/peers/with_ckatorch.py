"""CKA with ckatorch, on transformers' hidden states.

Its `CKA` class takes whole samples as the data points and runs the model twice, so `cka_base` is the like for like.
"""

from itertools import combinations

import torch
from by_hand import each_photo
from ckatorch import cka_base
from with_transformers import load, visual_states

__all__ = ["cka", "load"]


def cka(loaded, photos, prompt):
    model, processor = loaded

    def analyse(inputs, image):
        states = [x.double() for x in visual_states(model, inputs, image)]  # once, not for each pair
        matrix = torch.eye(len(states))
        for i, j in combinations(range(len(states)), 2):
            matrix[i, j] = matrix[j, i] = cka_base(states[i], states[j])
        return matrix

    return each_photo(analyse, processor, photos, prompt).mean(0)
