"""Seeded fault injection: `./run soak [KIND...] [--rounds N] [--seed N]`. test_faults.py plays a few rounds."""

import argparse
import collections
import concurrent.futures
import functools
import random
import sys

from .playing import KINDS, play_all


def play_seeds(kind, seeds):
    endings = []
    for fault, ending in play_all(kind, ((*random.Random(seed).choice(KINDS[kind].PAIRS), seed) for seed in seeds)):
        endings.append((fault, ending.partition(" at ")[0]))
        if ending.startswith("BROKEN"):
            print(kind, fault, ending, flush=True)
    return endings


def play_kind(kind, seeds, lanes):
    """Returns how many rounds failed."""
    with concurrent.futures.ProcessPoolExecutor(lanes) as pool:
        shares = pool.map(functools.partial(play_seeds, kind), [seeds[lane::lanes] for lane in range(lanes)])
        counts = collections.Counter(ending for share in shares for ending in share)
    for (fault, ending), count in sorted(counts.items()):
        print(f"{fault:16} {ending:28} {count}")
    broken = sum(count for (_, ending), count in counts.items() if ending == "BROKEN")
    print(f"{kind}: {len(seeds) - broken} passed, {broken} failed")
    return broken


def main():
    parser = argparse.ArgumentParser(prog="./run soak")
    parser.add_argument("kinds", nargs="*", choices=list(KINDS), help="the kinds of round (default: all)")
    parser.add_argument("--rounds", type=int, help="of each kind (default: 2,000, and fewer of the slow kinds)")
    parser.add_argument("--seed", type=int, default=0, help="the first round's; each later one has the next")
    parser.add_argument("--kernels", type=int, default=4, help="how many rounds to play at once")
    arguments = parser.parse_args()
    broken = 0
    for kind in arguments.kinds or KINDS:
        seeds = range(arguments.seed, arguments.seed + (arguments.rounds or KINDS[kind].ROUNDS))
        broken += play_kind(kind, seeds, arguments.kernels)
    return int(broken > 0)


if __name__ == "__main__":
    sys.exit(main())
