"""Runs the jobs of test_energy.py on a GPU, and leaves their traces and output in a folder.

python tests/gpu/record_energy.py FOLDER [NAME ...]
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from record import JOBS, WORKLOADS, run


def main(folder, *names):
    folder = Path(folder).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    gpuscope = [sys.executable, "-m", "gpuscope"]
    record = [*gpuscope, "record", "-f", "--activity", "-o", folder / "energy_activity.bin", "--"]
    jobs = {
        "energy_doctor": [*gpuscope, "doctor"],
        "energy_activity": [*record, sys.executable, JOBS / "activity.py"],
    }
    # Too short to score. They show that each operator runs, and is described.
    mix = [sys.executable, WORKLOADS / "energy_mix.py", folder, "--scale=0.08", "--phases"]
    jobs["energy_a"] = [*mix, "steady", "solo", "varied", "--sets=a"]
    jobs["energy_b"] = [*mix, "graph", "solo", "steady", "--sets=b"]
    chosen = [name for name in jobs if name in names or not names]
    with ThreadPoolExecutor(len(jobs)) as pool:
        for job in [pool.submit(run, folder, name, jobs[name], "") for name in chosen]:
            job.result()


if __name__ == "__main__":
    main(*sys.argv[1:])
