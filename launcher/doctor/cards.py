"""What the checks of GPUs share with the gate: whether a card can be had, and who holds it."""

from collections.abc import Iterable

from launcher.devices.cuda_visibility import Card
from launcher.devices.processes import describe_process
from launcher.doctor.fixes import IF_YOURS
from launcher.doctor.result import Result
from launcher.util.sizes import format_bytes

NO_CARDS_ON_PURPOSE = ("", "-1", "none", "nodevfiles")  # the last is older Slurm's, for a job without GPUs
NO_GPU_IN_JOB = Result(
    "warn", "this Slurm job was given no GPU", "# ask for one: add --gpus 1 to srun, salloc or sbatch"
)


def is_available(card: Card) -> bool:
    return not (card.prohibited or (card.exclusive and card.users))


def unavailable(cards: list[Card]) -> Result:
    """The failure that says why these cards, none of which `is_available`, cannot be had."""
    users = [describe_process(pid) for card in cards for pid, _ in card.users]
    if not users:
        return Result("fail", describe_users(cards), "sudo nvidia-smi -c DEFAULT")
    fix = users[0].end_command + IF_YOURS
    return Result("fail", f"the card admits one process at a time\n{describe_users(cards)}", fix, busy=True)


def describe_users(cards: Iterable[Card]) -> str:
    """A line for each process on these cards, and for each card that admits none."""
    lines = []
    for card in cards:
        if card.prohibited:
            lines.append(f"the {card.name} is in compute mode Prohibited")
        for pid, used in card.users:
            amount = format_bytes(used) if used else "part"
            lines.append(f"{amount} of the {card.name} is held by {describe_process(pid)}")
    return "\n".join(lines)
