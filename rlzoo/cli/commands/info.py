"""rlzoo info"""

from typing import TYPE_CHECKING, Any

from rlzoo.cli.command import Context
from rlzoo.cli.flags import ModelName, Source
from rlzoo.cli.output import Cell, Column, Output, value_text
from rlzoo.cli.request import Request, identity

if TYPE_CHECKING:
    from rlzoo.catalog.options.listing import OptionInfo
    from rlzoo.catalog.registry import Entry


def run(context: Context, *, model: ModelName, source: Source) -> None:
    """Describe a model and its options, with their values and meanings."""
    from rlzoo.catalog.options.listing import describe_options
    from rlzoo.catalog.options.values import parse_settings

    request = Request(context, model, source)
    conditional: dict[str, dict[str, Any]] = {}
    if checkpoint := request.checkpoint():
        built = request.model(None, None, checkpoint=checkpoint)
        assert built.recipe is not None
        facts = identity(built) | {"origin": checkpoint.source}
        options = describe_options(built.recipe.factory, [built.recipe.options], {})
    else:
        entry = context.catalog.get(model)
        facts = {"model": entry.name}
        facts |= {
            k: getattr(entry, k) for k in ("summary", "family", "matches", "origin", "obs", "act")
        }
        image, conditional = _by_observation(entry)
        own = parse_settings(source.settings or [])
        options = describe_options(entry.factory, entry.layers(image), own)
    if context.out.as_json:
        context.out.json({"name": facts["model"], **facts, "options": options, **conditional})
    else:
        _show(context.out, facts, options, conditional)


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


def _show(
    out: Output,
    facts: dict[str, str],
    options: "list[OptionInfo]",
    conditional: dict[str, dict[str, Any]],
) -> None:
    out.facts({name: value for name, value in facts.items() if value})
    for when, changed in conditional.items():
        settings = " ".join(f"{key}={value_text(value)}" for key, value in changed.items())
        out.line()
        out.paragraph(f"{when.replace('_', ' an ').capitalize()} in the observation: {settings}")
    if not options:
        out.line()
        out.paragraph("Its options are the keyword arguments of its factory: --set KEY=VALUE.")
        return
    out.heading("Options (--set KEY=VALUE); * marks a value that this model chooses")
    rows: list[list[Cell]] = [
        [
            (f"{'*' if option.chosen else ' '} {option.key}", "cyan" if option.chosen else ""),
            value_text(option.value).replace("],[", "], ["),
            " ".join(filter(None, [option.description, option.allowed and f"({option.allowed})"])),
        ]
        for option in options
    ]
    out.table([Column("  key"), Column("value", wraps=True), Column("meaning", wraps=True)], rows)
