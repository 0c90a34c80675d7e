"""What `train` asks of the planner. Only a warning rests on anything that could differ on a rerun."""

from collections.abc import Callable

from fullbore.errors import UserError
from fullbore.job import Job
from fullbore.planning.planner import (
    GIB,
    Hardware,
    Planner,
    Settings,
    describe_shortage,
    find_hardware,
    gibibytes,
    offload_folder,
    spell,
)

_MARGIN = 1.1  # A job is refused only if it would not fit even with the prediction's error in its favour.


def choose_layout(job: Job, say: Callable[[str], None]) -> Settings:
    """The settings to add to a job that has none of --pp, --dp and --tp."""
    settings, hardware = _describe(job)
    try:
        plan = Planner(settings, hardware).choose()
    except UserError:  # The engine names a mistake in its turn, after those that it looks for first.
        plan = None
    if plan is None:
        return {"dp": job.resources.ranks or 1}
    say(f"Chose   {spell(plan.flags, job.settings)}")
    return plan.flags


def require_room(job: Job) -> list[str]:
    """Refuses a job that cannot fit. Returns warnings."""
    settings, hardware = _describe(job)
    try:
        plan = Planner(settings, hardware).predict()
        # Much of a checkpoint is on the disk before the rest has been copied, so it is no reason to refuse.
        planner = Planner({key: value for key, value in settings.items() if key != "save_every"}, hardware)
        certain = planner.predict()
    except UserError:  # As above.
        return []
    if certain.memory > _MARGIN * hardware["memory"]:
        having = "has" if job.device_memory is None else "--device-memory limits to"
        raise UserError(
            f"this job needs {describe_shortage(certain, hardware, having)}. {planner.advise(certain)} "
            "To start it all the same, give a larger --device-memory."
        )
    _, at_present = _describe(job, free=True)
    # What the ranks have taken so far is no longer free.
    if plan.memory - planner.describe()["hardware"]["idle_memory"] > at_present["memory"]:
        return [f"this job needs {describe_shortage(plan, at_present, 'has room for')}. It may run out."]
    if 0 < (room := at_present["tier_memory"]) < plan.tier_memory:
        place = "host memory" if hardware["gpus"] else str(offload_folder(settings))
        return [f"this job puts about {gibibytes(plan.tier_memory)} in {place}, with {gibibytes(room)} free."]
    return []


def _describe(job: Job, *, free: bool = False) -> tuple[Settings, Hardware]:
    resources = job.resources
    device, hardware = find_hardware(job.device, resources.cores, offload_folder(job.settings), free=free)
    hardware["hosts"] = resources.hosts
    if resources.ranks is not None:
        hardware["ranks"] = resources.ranks
    if hardware["gpus"] and resources.gpus:
        hardware["devices"] = resources.gpus
    if job.device_memory is not None and not free:
        hardware["memory"] = job.device_memory * GIB
    return job.settings | {"device": device, "threads": job.threads}, hardware
