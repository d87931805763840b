"""The streams of an encoder. Sets, texts and codes have theirs; its kind chooses the rest."""

from collections.abc import Callable
from typing import Any

from rlzoo.catalog.options.encoders import EncoderOptions
from rlzoo.errors import RlzooError
from rlzoo.nn.encoders.inputs import InputLayers
from rlzoo.nn.encoders.sets import SetStream
from rlzoo.nn.encoders.tokens import Codes, TextStream
from rlzoo.spaces.images import layout_of
from rlzoo.spaces.leaves import Leaf, PaddedLeaf
from rlzoo.spaces.ragged import Tokens


def streams_of(
    options: EncoderOptions, inputs: InputLayers, usual: Callable[[Leaf], Any]
) -> dict[Leaf, Any]:
    """Each stream, by the first leaf that it reads."""
    context, streams, sets = inputs.context, {}, set()
    for leaf in context.read:
        found = context.leaves[leaf]
        if found.set_name in sets:
            continue
        stream: Any
        if found.set_name:
            sets.add(found.set_name)
            stream = _set_stream(found.set_name, options, inputs)
        elif isinstance(leaf, PaddedLeaf) and isinstance(text := leaf.source, Tokens):
            stream = TextStream(text, options.text_width)
            hashed = isinstance(text.vocabulary, int)
            context.note(
                f"{leaf.key('obs')} is embedded as at most {text.limit:,} {options.text} "
                "(encoder.max_tokens)"
                + f", hashed to {text.count:,} rows (encoder.vocabulary)" * hashed
                + "."
            )
        elif found.codes and leaf not in inputs.images:
            layout = layout_of(leaf.shape) if found.axes > 2 else None
            stream = Codes(leaf, layout, options.code_width)
            context.note(f"{leaf.key('obs')} holds codes, each embedded {options.code_width} wide.")
        else:
            stream = usual(leaf)
        streams[leaf] = stream
    return streams


def _set_stream(name: str, options: EncoderOptions, inputs: InputLayers) -> SetStream:
    context = inputs.context
    own = [leaf for leaf in context.read if context.leaves[leaf].set_name == name]
    masks = [leaf for leaf in own if context.leaves[leaf].marks]
    parts = [leaf for leaf in own if leaf not in masks]
    if len(own) < len(whole := context.sets[name]):
        raise RlzooError(
            f"the set {name} is read as a whole, so actor_reads and critic_reads must name all or "
            f"none of {', '.join(whole)}."
        )
    marks = context.leaves[masks[0]].marks if masks else ""
    count = context.leaves[parts[0]].elements
    if masks and isinstance(masks[0], PaddedLeaf):
        how = f"at most {count:,} elements (encoder.max_elements)"
    elif masks:
        how = f"{count:,} rows, where {masks[0].key('obs')} marks the {marks} (encoder.set_masks)"
    else:
        how = f"{count:,} elements, with no mask (encoder.set_masks)"
    context.note(f"{name if name == 'obs' else f'obs.{name}'} is read as a set of {how}.")
    keys = [leaf.key("obs") for leaf in (*parts, *masks)]
    return SetStream(keys, marks, list(map(inputs.flat, parts)), options)
