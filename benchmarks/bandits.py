"""The default `ThompsonAgent` against the baselines, by expected regret.

python -m benchmarks.bandits               # the full run; results go to --out as they come, so it can resume
python -m benchmarks.bandits --seeds 20 --agents thompson --problems mushroom
python -m benchmarks.bandits --time        # only the cost of a decision
"""

import argparse
import functools
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from benchmarks.bandit_problems import PROBLEMS
from dither import bandits

STEPS = {"mushroom": 50_000, "digits": 20_000, "wheel": 20_000}
OTHER_STEPS = 5000
# The agents' defaults and the baselines' settings were chosen on seeds below this.
FIRST_SEED = 200
SCALED = "thompson, rewards x1000"
AGENTS: dict[str, Any] = {
    "thompson": bandits.ThompsonAgent,
    SCALED: bandits.ThompsonAgent,
    "linear thompson": bandits.LinearThompsonAgent,
    # The best on mushroom of seven settings.
    "linear thompson, ridge 0.01": functools.partial(bandits.LinearThompsonAgent, ridge=0.01),
    "greedy": bandits.GreedyAgent,
    "1%-greedy": functools.partial(bandits.EpsilonGreedyAgent, epsilon=0.01),
    "0.2%-greedy": functools.partial(bandits.EpsilonGreedyAgent, epsilon=0.002),
}


def trial(problem: str, agent: str, seed: int, steps: int) -> dict[str, Any]:
    """All agents meet the same contexts and rewards under one seed."""
    contexts, rewards, expected = PROBLEMS[problem](steps, np.random.default_rng([seed, 1]))
    factor = 1000 if agent == SCALED else 1
    player = AGENTS[agent](contexts.shape[1], rewards.shape[1], seed=seed)
    began = time.perf_counter()
    result = bandits.play(player, contexts, factor * rewards, expected_rewards=factor * expected)
    milliseconds = 1e3 * (time.perf_counter() - began) / steps
    scores = {"regret": result.total_regret / factor, "relative": result.relative_regret, "ms": milliseconds}
    return {"problem": problem, "agent": agent, "seed": seed, "steps": steps} | scores


def time_decisions(problems: list[str], steps: int | None) -> None:
    trial("wheel", "thompson", 0, 100)  # compiles
    for problem in problems:
        found = trial(problem, "thompson", FIRST_SEED, steps or STEPS.get(problem, OTHER_STEPS))
        print(f"{problem:10}{found['ms']:.2f} ms a decision with its update, over {found['steps']:,} steps")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(STEPS))
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=list(AGENTS), metavar="AGENT")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, help="in place of each problem's own number")
    parser.add_argument("--out", type=Path, default=Path("bandits.jsonl"), help="delete it to start afresh")
    parser.add_argument("--time", action="store_true", help="time the default agent, on one seed")
    given = parser.parse_args()
    torch.set_num_threads(1)
    if given.time:
        time_decisions(given.problems, given.steps)
        return

    saved = map(json.loads, given.out.read_text().splitlines()) if given.out.exists() else ()
    done = {(row["problem"], row["agent"], row["seed"], row["steps"]): row for row in saved}
    wanted = [
        (problem, agent, seed, given.steps or STEPS.get(problem, OTHER_STEPS))
        for problem in given.problems
        for agent in given.agents
        for seed in range(FIRST_SEED, FIRST_SEED + given.seeds)
    ]
    for key in wanted:
        if key not in done:
            done[key] = trial(*key)
            print(*key, f"{done[key]['regret']:.0f}", flush=True)
            with given.out.open("a") as file:
                file.write(json.dumps(done[key]) + "\n")
    groups = pd.DataFrame([done[key] for key in wanted]).groupby(["problem", "agent"], sort=False)
    table = groups.agg(
        regret=("regret", "mean"),
        std=("regret", "std"),
        worst=("regret", "max"),
        relative=("relative", "mean"),
        ms=("ms", "mean"),
    )
    print(table.round({"regret": 0, "std": 0, "worst": 0, "relative": 4, "ms": 2}).to_string())


if __name__ == "__main__":
    main()
