"""--help: the commands by job, the options by topic, and examples at the end."""

import re
from typing import Any

from typer.core import TyperGroup

from rlzoo.cli.repeats import RepeatAwareCommand

JOBS = {
    "Pick a network": ("list", "info", "inspect", "fit"),
    "Time it": ("bench", "compare"),
    "Understand a policy": ("forward", "check", "diagnose", "eval"),
    "Ship it": ("shrink", "export", "diff"),
}
#: A command's own options come first, and then these.
TOPICS = {
    "Budget": ("--flash", "--params", "--macs", "--latency", "--keep"),
    "Episodes": ("--episodes", "--max-steps", "--perturb", "--target-return", "--min-return"),
    "Spaces and environment": ("--obs", "--act", "--env", "--env-arg", "--wrap"),
    "Your observations": ("--data", "--columns"),
    "The model": ("--set", "--weights", "--partial", "--normalize", "--module"),
    "Your own code": ("--call", "--returns", "--factory"),
    "Output": ("--output", "--force", "--save", "--plot", "--video", "--markdown", "--json"),
    "General": ("--config", "--debug", "--help", "-h"),
}
EXAMPLES = {
    "rlzoo": (
        "list --env CartPole-v1",
        "inspect vision --obs 84x84x4",
        "eval ppo.zip --env CartPole-v1",
        "export ppo.zip -o policy.onnx",
    ),
    "list": ("list q-network", "list --env CartPole-v1 --sort params --max-params 50k"),
    "info": ("info lstm", "info lstm --set core.kind=gtrxl"),
    "inspect": (
        "inspect vision --obs 84x84x4",
        "inspect agent.py:Actor --env Pendulum-v1 --plot actor.svg",
        "inspect model_1500.pt",
    ),
    "fit": ("fit impala --params 2M", "fit mlp lstm gtrxl --params 20k --save zoo.toml"),
    "bench": (
        "bench lstm --device cuda",
        "bench mlp lstm --mode act --plot speed.png",
        "bench policy.onnx --rate 1000",
    ),
    "compare": ("compare old.json new.json --fail-slower 10",),
    "forward": (
        'forward ppo.zip --data "[0.1, 0.5, -0.1, 0.3]"',
        "forward vision --env ALE/Pong-v5 --wrap atari --steps 200",
    ),
    "check": ("check agent.py:Agent --env CartPole-v1", "check policy.onnx"),
    "diagnose": ("diagnose ppo.zip --env CartPole-v1", "diagnose policy.onnx --data log.csv"),
    "eval": (
        "eval logs/ppo/Hopper-v3_1",
        "eval old.zip new.zip --env CartPole-v1 --episodes 100",
        "eval ppo.zip --env CartPole-v1 --perturb delay=0,1,2,4 --plot delay.png",
    ),
    "shrink": (
        "shrink sac.zip --env HalfCheetah-v5 --flash 16KB -o policy.c",
        "shrink sac.zip --env HalfCheetah-v5 --keep 95% -o small.onnx",
    ),
    "export": (
        "export ppo.zip -o policy.onnx",
        "export ppo.zip -o policy.c --dtype int8 --target cortex-m4",
    ),
    "diff": ("diff ppo.zip policy.onnx --fail-above 1e-4", "diff mlp sb3-mlp"),
}


class Command(RepeatAwareCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Typer would write `{MODEL...}...`, and braces elsewhere stand for a choice."""
        pieces = super().collect_usage_pieces(ctx)
        return [re.sub(r"^\{(.*?)(?:\.\.\.)?\}", r"\1", piece) for piece in pieces]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        topic_of = {flag: topic for topic, flags in TOPICS.items() for flag in flags}
        rows: dict[str, list[tuple[str, str]]] = {t: [] for t in ("Arguments", "Options", *TOPICS)}
        for parameter in self.get_params(ctx):
            if not (record := parameter.get_help_record(ctx)):
                continue
            if parameter.param_type_name == "argument":
                rows["Arguments"].append((parameter.metavar or record[0], _plain(record[1])))
            else:
                topic = topic_of.get(parameter.opts[0], "Options")
                rows[topic].append((record[0], _plain(record[1])))
        for topic, records in rows.items():
            if records:
                with formatter.section(topic):
                    formatter.write_dl(records, col_max=22)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_examples(formatter, EXAMPLES[str(self.name)])


class Commands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for job, names in JOBS.items():
            with formatter.section(job):
                formatter.write_dl([(f"{n:8}", self.commands[n].short_help) for n in names])

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_examples(formatter, EXAMPLES["rlzoo"])


def _plain(text: str) -> str:
    """Without the ranges that only keep input sane. An error gives those."""
    return re.sub(r"(  \[|; )(\d+<=x<=\d+|x>=\d+)\]$", lambda m: "]" if m[1] == "; " else "", text)


def _write_examples(formatter: Any, examples: tuple[str, ...]) -> None:
    with formatter.section("Examples"):
        for example in examples:
            formatter.write(f"  rlzoo {example}\n")
