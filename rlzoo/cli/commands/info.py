"""rlzoo info"""

from typing import TYPE_CHECKING, Any

from rlzoo.cli.context import Context
from rlzoo.cli.environment import Environment
from rlzoo.cli.flags import ModelName, Source, Spaces
from rlzoo.cli.request import Request, identity
from rlzoo.errors import RebuildError

if TYPE_CHECKING:
    from rlzoo.catalog.registry import Entry
    from rlzoo.checkpoints.checkpoint import Checkpoint


def run(context: Context, *, model: ModelName, source: Source) -> None:
    """Describe a model and its options, with their values and meanings."""
    from rlzoo.catalog.options.listing import describe_options
    from rlzoo.cli.rendering.info import show_info

    request = Request(context, model, source)
    conditional: dict[str, dict[str, Any]] = {}
    remarks: dict[str, Any] = {}
    if checkpoint := request.checkpoint():
        try:
            built = request.model(
                Environment(context, Spaces()), checkpoint=checkpoint, to_count=True
            )
        except RebuildError:
            _show_file(context, checkpoint)
            return
        facts = identity(built) | {"origin": checkpoint.source}
        recipe = built.recipe
        options = describe_options(recipe.factory, [recipe.options], {}) if recipe else []
        asked = [question.to_dict() for question in built.open_questions]
        remarks = {"questions": asked, "notes": list(built.assumptions)}
        if checkpoint.questions:
            from rlzoo.cli.rendering.contents import UNKNOWN, needs, without_guesses

            facts |= {} if checkpoint.knows("act") else {"act": UNKNOWN}
            options = without_guesses(options, checkpoint)
            for note in needs(checkpoint):
                context.out.note(note)
    else:
        entry = context.catalog.get(request.name)
        facts = {"model": entry.name}
        facts |= {
            k: getattr(entry, k) for k in ("summary", "family", "matches", "origin", "obs", "act")
        }
        image, conditional = _by_observation(entry)
        if request.source.weights is not None:
            context.out.note(
                "info builds nothing, so --weights is not read; `rlzoo inspect` reads it."
            )
        own = request.options(entry.factory)
        options = describe_options(entry.factory, entry.layers(image), own)
    if context.out.as_json:
        context.out.json(
            {"name": facts["model"], **facts, "options": options, **conditional, **remarks}
        )
    elif checkpoint and not recipe:
        context.out.facts(facts)
        context.out.line()
        context.out.paragraph("It runs as it was exported. `rlzoo inspect` shows its graph.")
    else:
        show_info(context.out, facts, options, conditional)


def _show_file(context: Context, checkpoint: "Checkpoint") -> None:
    """For a file whose network cannot be rebuilt, or not until its questions are answered."""
    from rlzoo.cli.rendering.contents import UNKNOWN, needs
    from rlzoo.spaces.describe import describe

    facts = {"model": checkpoint.path.name}
    for role, space in (("obs", checkpoint.obs_space), ("act", checkpoint.act_space)):
        facts[role] = describe(space) if space is not None and checkpoint.knows(role) else UNKNOWN
    facts["origin"] = checkpoint.source
    notes = needs(checkpoint) or [f"It cannot be rebuilt exactly: {checkpoint.rebuild_error}."]
    for note in notes:
        context.out.note(note)
    if context.out.as_json:
        asked = [question.to_dict() for question in checkpoint.questions]
        remarks = {"options": [], "questions": asked, "notes": notes}
        context.out.json({"name": facts["model"], **facts, **remarks})
    else:
        context.out.facts(facts)
        context.out.line()
        context.out.paragraph("It has no options to show. `rlzoo inspect` lists its tensors.")


def _by_observation(entry: "Entry") -> tuple[bool, dict[str, dict[str, Any]]]:
    """Whether its default observation has an image, and what changes for the other kind."""
    if not any(part.with_image or part.without_image for part in entry.lineage):
        return False, {}
    from rlzoo.spaces.images import has_image
    from rlzoo.spaces.parse import read_space

    image = has_image(read_space(entry.obs, "obs"))
    usual, other = (
        {k: v for layer in entry.layers(i) for k, v in layer.items()} for i in (image, not image)
    )
    changed = {key: value for key, value in other.items() if usual.get(key) != value}
    return image, {"without_image" if image else "with_image": changed}
