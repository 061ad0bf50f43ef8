"""Plants CUDA's out-of-memory error in the third step of the trainings numbered FAILING, on the last rank."""

import os
from itertools import count

import torch

MESSAGE = (
    "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.19 GiB of which 1.06 GiB is "
    "free.\nSee the documentation for Memory Management."
)


def failing_step(numbers):
    from dgl_dgcnhn.trainer.training.trainer import Trainer

    step = Trainer.step
    trainings = count()

    def fail(_):
        raise torch.OutOfMemoryError(MESSAGE)

    def planted(trainer, number):
        if number == 2 and next(trainings) in numbers:
            trainer.watch(fail, lambda: None)  # between forward and backward, where the others are in a collective
        step(trainer, number)

    return planted


def install():
    if int(os.environ.get("RANK", -9)) + 1 == int(os.environ.get("WORLD_SIZE", 1)):
        from dgl_dgcnhn.trainer.training.trainer import Trainer

        Trainer.step = failing_step([int(number) for number in os.environ["FAILING"].split()])
