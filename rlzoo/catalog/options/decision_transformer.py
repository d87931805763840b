"""The options of the Decision Transformer."""

from rlzoo.catalog.options.declaration import ModelOptions, option
from rlzoo.catalog.options.types import Count, Depth, Positive, Real, Width


class DecisionTransformerOptions(ModelOptions):
    size: Width = option(128, "Width of each token; the feed-forward has four times as much.")
    layers: Depth = option(3, "Transformer layers.", changes="tensors")
    heads: Count = option(1, "Attention heads, which share that width.")
    window: Count = option(20, "The most recent steps that each action is chosen from.")
    max_steps: Count = option(
        1000, "Steps of an episode with an embedding; later ones share the last.", changes="tensors"
    )
    dropout: float = option(
        0.1, "On embeddings, attention and both branches.", ge=0, lt=1, changes="training"
    )
    return_scale: Positive = option(1.0, "Divides the return-to-go; the authors use 1000.")
    target_return: Real = option(
        0.0, "The return to aim for, where the input of that name is left out.", changes="training"
    )
