"""Choosing the statements of a script to leave out: the work that a class does not need.

Whatever is not recognised as work stays, since it may configure the class.
"""

import ast
import builtins
import re
from dataclasses import dataclass

from rlzoo.custom.importing.statements import (
    BLOCKS,
    CONTAINER_METHODS,
    DEFINITIONS,
    FUNCTIONS,
    IMPORTS,
    LOOPS,
    Effects,
    bodies,
    dotted,
    effects,
    flat,
    is_main_guard,
    last,
)

_TRAINING = re.compile(r".*\.(backward|step|learn)")
_WRITERS = re.compile(r"(.*\.)?\w*Writer|(wandb|mlflow|neptune|plt|sns|pylab|matplotlib|mpl)\..*")
_WORK = re.compile(
    rf"{_TRAINING.pattern}|{_WRITERS.pattern}|(.*\.)?optim\..*|input|.*env.*\.seed|(.*\.)?"
    r"((train|main|run|learn|fit|play|test|evaluate|rollout|plot|save|launch)(_\w+)?"
    r"|eval_\w+|make|make_vec|make_\w*envs?|reset|render|close|sleep|show|spawn|start|exit|quit|dump|Fire"
    r"|savefig|savez|savetxt|makedirs|mkdir|rmtree|system|write|write_text|write_bytes|touch"
    r"|set_num_(interop_)?threads|set_start_method|set_default_device|basicConfig"
    r"|set_float32_matmul_precision|set_flush_denormal)"
)
_DRAWS = re.compile(r".*(rand|normal|uniform|orthogonal).*|(torch\.)?nn\.[A-Z]\w*")
# With these, code can reach a name that it never spells.
_DYNAMIC = {"globals", "eval", "exec"}


@dataclass(frozen=True)
class Pruned:
    body: list[ast.stmt]
    left_out: list[ast.stmt]
    needed: set[str]
    #: Names that the script reads and that no statement in `body` binds.
    unbound: set[str]


def prune(tree: ast.Module, wanted: str | None) -> Pruned:
    """What to run for the name `wanted`; with None, for any name that another file may import."""
    body = [part for s in tree.body for part in (s.orelse if is_main_guard(s) else [s])]  # type: ignore[attr-defined]
    script = _Script(body)
    needed, kept = script.closure(script.importable() if wanted is None else {wanted})
    left_out = script.work(kept, for_one_name=wanted is not None)
    if wanted and script.returns_a_global(wanted):
        left_out = []
    bound = {n for s, own in script.effects.items() if s not in left_out for n in own.binds}
    read = {name for own in script.effects.values() for name in own.reads}
    unbound = {n for n in read - bound if n and n[:2] != "__" and not hasattr(builtins, n)}
    return Pruned(_without(body, set(left_out)), left_out, needed, unbound)


class _Script:
    def __init__(self, body: list[ast.stmt]) -> None:
        self.effects = dict(flat(body, Effects()))
        self.defined = {s.name: s for s in self.effects if isinstance(s, DEFINITIONS)}
        self.imported = {
            name for s, own in self.effects.items() if isinstance(s, IMPORTS) for name in own.binds
        }
        # What calling each function, class or method does. Methods are known by name alone.
        self.callees: dict[str, Effects] = {}
        for name, definition in self.defined.items():
            methods = definition.body if isinstance(definition, ast.ClassDef) else []
            named = [(f".{m.name}", m) for m in methods if isinstance(m, FUNCTIONS)]
            named += [(name, m) for key, m in named if key in (".__init__", ".__post_init__")]
            for key, function in named if methods else [(name, definition)]:
                own = effects(function, when_called=True)
                own.binds.discard(function.name)
                self.callees.setdefault(key, Effects()).add(own)
        classes = {name for name, s in self.defined.items() if isinstance(s, ast.ClassDef)}
        self.instances = {"self"} | {
            dotted(node.targets[0])
            for statement in body
            for node in ast.walk(statement)
            if isinstance(node, ast.Assign) and dotted(node.value).partition(".")[0] in classes
        }
        self.deep = {s: self._with_callees(own) for s, own in self.effects.items()}

    def _with_callees(self, own: Effects) -> Effects:
        found, seen = Effects(), set[str]()
        found.add(own)
        while calls := found.calls - seen:
            seen |= calls
            for call in calls:
                owner = call.partition(".")[0]
                # `CONFIG.update` is the dict's method, whatever an agent's `update` does.
                of_data = last(call) in CONTAINER_METHODS and owner not in self.instances
                if owner not in self.imported and not ("." in call and of_data):
                    key = f".{last(call)}" if "." in call else call
                    found.add(self.callees.get(key, Effects()))
        return found

    def _calls(self, statement: ast.stmt, pattern: re.Pattern[str]) -> bool:
        return not isinstance(statement, DEFINITIONS) and any(
            map(pattern.fullmatch, self.deep[statement].calls)
        )

    def importable(self) -> set[str]:
        return {
            name
            for s, own in self.effects.items()
            if not self._calls(s, _TRAINING) and not self._calls(s, _WRITERS)
            if not (isinstance(s, LOOPS) and self._calls(s, _WORK))
            for name in own.binds
        }

    def closure(self, needed: set[str]) -> tuple[set[str], set[ast.stmt]]:
        """The names that `needed` depend on, and the statements that give those their values."""
        kept: set[ast.stmt] = set()
        while more := [s for s in self.effects if s not in kept and self._serves(s, needed, kept)]:
            kept.update(more)
            needed = needed.union(*(self.effects[s].reads for s in more))
            if needed & _DYNAMIC or needed >= {"sys", "__name__"}:
                needed |= self.importable()
        return needed, kept

    def _serves(self, statement: ast.stmt, needed: set[str], kept: set[ast.stmt]) -> bool:
        own, deep = self.effects[statement], self.deep[statement]
        if self._calls(statement, _TRAINING):
            return isinstance(statement, ast.Assign) and bool(own.binds & needed)
        works = self._calls(statement, _WORK)
        # A loop's counters and scores are no part of a class, even if a method logs them.
        written = (
            deep.changes if works and isinstance(statement, LOOPS) else deep.changes | deep.binds
        )
        if written & needed or works:
            return bool(written & needed)
        if isinstance(statement, DEFINITIONS):
            # A decorator or a base class may enter it in a registry that is needed.
            bases = getattr(statement, "bases", [])
            known = {n for x in (*statement.decorator_list, *bases) for n in effects(x).reads}
            return bool(known & needed - self.imported or deep.touches & needed)
        # `net = Net()` calls torch for its effects too, and configures nothing.
        touched = set() if isinstance(statement, ast.Assign) else deep.touches
        if touched.difference(vars(builtins)) & needed or "globals" in deep.calls:
            return True
        if any(last(call).startswith("register") for call in own.calls):
            return True
        # After a seed, each draw decides what the later ones get.
        later = (s for s in kept if s.lineno > statement.lineno)
        return self._calls(statement, _DRAWS) and any(self._calls(s, _DRAWS) for s in later)

    def work(self, kept: set[ast.stmt], *, for_one_name: bool) -> list[ast.stmt]:
        """The other statements that do work, and those that use what such work leaves."""
        left_out: list[ast.stmt] = []
        gone = {"plt", "matplotlib", "mpl", "sns"} & self.imported
        for statement, own in self.effects.items():
            if statement in kept or isinstance(statement, (*DEFINITIONS, *IMPORTS)):
                continue
            makes_env = own.calls and any(name.endswith(("env", "envs")) for name in own.binds)
            runs_own_code = bool(makes_env or (own.binds and own.calls & self.defined.keys()))
            idle = for_one_name and (isinstance(statement, LOOPS) or runs_own_code)
            if idle or self._calls(statement, _WORK) or self.deep[statement].reads & gone:
                left_out.append(statement)
                gone |= own.binds.difference(*(self.effects[s].binds for s in kept))
        return left_out

    def returns_a_global(self, name: str) -> bool:
        """Whether a function hands out an object of the script's, which its loop may train."""
        function = self.defined.get(name)
        if not isinstance(function, FUNCTIONS):
            return False
        objects = self.effects[function].reads - self.defined.keys() - self.imported
        results = [node.value for node in ast.walk(function) if isinstance(node, ast.Return)]
        return any(isinstance(result, ast.Name) and result.id in objects for result in results)


def _without(body: list[ast.stmt], left_out: set[ast.stmt]) -> list[ast.stmt]:
    remaining = []
    for statement in body:
        if isinstance(statement, BLOCKS):
            parts = [(inner, _without(inner, left_out)) for inner in bodies(statement) if inner]
            if not any(rest for _, rest in parts):
                continue
            for inner, rest in parts:
                inner[:] = rest or [ast.copy_location(ast.Pass(), statement)]
        if statement not in left_out:
            remaining.append(statement)
    return remaining
