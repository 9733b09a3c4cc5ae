"""python -m tests.simulation [--histories N] [--seed FIRST] [--own-loop]. With one history, its log is shown."""

import argparse
import logging
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.simulation.history import play


def outcome(own_loop, seed):
    logging.disable()
    try:
        play(seed, own_loop)
    except Exception as error:
        flags = f"--seed {seed} --histories 1" + " --own-loop" * own_loop
        return f"seed {seed}: {error!r}; replay with: python -m tests.simulation {flags}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--histories", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--own-loop", action="store_true", help="workers bring their own data and batch sizes")
    options = parser.parse_args()
    if options.histories == 1:
        logging.basicConfig(level=logging.DEBUG, format="%(message)s")
        print(dict(play(options.seed, options.own_loop).seen))
        return 0
    failures = 0
    with ProcessPoolExecutor() as pool:
        seeds = range(options.seed, options.seed + options.histories)
        for failure in pool.map(partial(outcome, options.own_loop), seeds, chunksize=100):
            if failure:
                failures += 1
                print(failure, flush=True)
    print(f"{options.histories - failures} passed, {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())
