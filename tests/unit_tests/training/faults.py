"""The trainer with a fault on its last rank: `faults.py KIND@STEP FLAGS`.

Without arguments, it forks the ranks of each job that standard input names, so that all share one import of Megatron.
"""

import json
import multiprocessing
import os
import signal
import socket
import sys

import torch

from megatron_gdp.training import run
from megatron_gdp.training.command import main
from megatron_gdp.training.ranks import rank, world_size
from megatron_gdp.training.trainer import Trainer


def train(fault, flags):
    write_state, step = run.write_state, Trainer.step

    def strikes(kind, number):
        return fault == f"{kind}@{number}" and rank() == world_size() - 1

    def write_and_die(trainer, folder):
        write_state(trainer, folder)
        if strikes("kill-in-save", trainer.scheduler.num_steps):
            signal.raise_signal(signal.SIGKILL)

    def faulty_step(trainer, batches):
        if strikes("sigterm", trainer.scheduler.num_steps + 1):
            signal.raise_signal(signal.SIGTERM)
        if strikes("nan", trainer.scheduler.num_steps + 1):
            trainer.model.module.decoder.final_norm.weight.data[0] = torch.nan
        return step(trainer, batches)

    run.write_state, Trainer.step = write_and_die, faulty_step
    sys.exit(main(flags))


def train_as(environment, fault, flags):
    os.environ.update(environment)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    train(fault, flags)


def job(ranks, fault, flags):
    """The exit status of each rank."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=train_as, args=(shared | {"RANK": str(i)}, fault, flags)) for i in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(300)
        process.kill()  # one that hangs
    return [process.exitcode for process in processes]


if sys.argv[1:]:
    train(sys.argv[1], sys.argv[2:])
for line in sys.stdin:
    print(json.dumps(job(*json.loads(line))), flush=True)
