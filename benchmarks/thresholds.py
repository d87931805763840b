"""The figures behind diagnose's thresholds: python thresholds.py FOLDER

FOLDER is what train_agents.py wrote. Each figure is that of the worst layer that is judged.
"""

import sys
from pathlib import Path

import gymnasium
import numpy as np

import rlzoo
from rlzoo.analysis.health.diagnosis import examine
from rlzoo.runtime.playing import own_play

STEPS = 1000


def figures(model, env_id, deterministic):
    env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make(env_id))
    evidence = examine(model, own_play(model, env, STEPS, 0, deterministic))
    diagnosis, hidden = evidence.diagnosis, evidence.hidden
    judged = [(layer, units) for layer, units in hidden if not units.ends_in_value]
    return {
        "return": np.mean(env.return_queue),
        "dormant": max(layer.dormant for layer, _ in hidden),
        "dead": max(units.dead() for _, units in hidden),
        "saturated": max(layer.saturated for layer, units in judged if units.acting),
        "in a critic": max((x.saturated for x, units in judged if not units.acting), default=0),
        "rank": min(layer.rank for layer, _ in judged),
        "centred": min(units.centred_rank() for _, units in judged),
        "of weights": min(units.weight_rank() for _, units in judged),
        "at bounds": diagnosis.policy.at_bounds or 0,
        "response": evidence.response,
        "far": max((entry.share for entry in diagnosis.inputs.out_of_range or ()), default=0),
    }, sorted({finding.code for finding in diagnosis.findings})


if __name__ == "__main__":
    for folder in sorted(Path(sys.argv[1]).iterdir()):
        files = sorted(folder.glob("*.zip"), key=lambda file: int(file.stem.split("_")[0]))
        statistics = next(folder.glob("*.pkl"), None)
        # The statistics are those at the end of the run.
        for file in files[-1:] if statistics else files:
            model = rlzoo.load(file, normalize=statistics)
            env_id = "Pendulum-v1" if model.layout.means else "CartPole-v1"
            numbers, codes = figures(model, env_id, deterministic=True)
            shown = ", ".join(f"{name} {value:.3g}" for name, value in numbers.items())
            print(f"{folder.name}/{file.name}: {shown}", *codes, flush=True)
