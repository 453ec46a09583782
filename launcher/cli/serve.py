"""`launch serve`."""

import os
from typing import TYPE_CHECKING, Annotated

from launcher.cli import options as shared
from launcher.cli.console import log, progress
from launcher.errors import InputError
from launcher.options import ModelOptions, RunOptions
from launcher.sampling_params import SamplingParams

if TYPE_CHECKING:
    from launcher.engine.model import Model
    from launcher.mesh.shapes import Work
    from launcher.preflight.stages import Preflight

_server = shared.group("Server")
_PLANNED_SEQUENCES = 64
_WARM_UPS = [{"temperature": 0}, {"temperature": 1}, {"temperature": 1, "presence_penalty": 1}]


def serve(
    config: shared.Config,
    checkpoint: shared.Checkpoint = None,
    step: shared.Step = None,
    revision: shared.Revision = None,
    tokenizer: shared.Tokenizer = None,
    adapter: shared.Adapter = None,
    generation_config: shared.GenerationConfig = "auto",
    host: Annotated[str, _server(metavar="ADDRESS", help="Any but loopback needs --api-key.")] = "127.0.0.1",
    port: Annotated[int, _server(metavar="N", min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, _server(metavar="KEY", envvar="LAUNCH_API_KEY", help="Clients must send it as a bearer token.")
    ] = None,
    allow_anyone: Annotated[bool, _server("--allow-anyone", help="Serve other machines with no key.")] = False,
    allow_origin: Annotated[
        list[str] | None, _server(metavar="URL", help="A site whose pages may call the server. May be repeated.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, _server(metavar="NAME", help="A name by which a proxy calls the server. May be repeated.")
    ] = None,
    max_queue: Annotated[int, _server(metavar="N", min=1, help="Completions that may wait; more get 429.")] = 256,
    precision: shared.Precision = "auto",
    devices: shared.Devices = "auto",
    mesh: shared.Mesh = None,
    batch: shared.Batch = None,
    context: shared.Context = None,
    wait: shared.Wait = 0,
    coordinator: shared.Coordinator = None,
    processes: shared.Processes = None,
    process_id: shared.ProcessId = None,
    quiet: shared.Quiet = False,
    verbose: shared.Verbose = False,
) -> None:
    """Serve OpenAI's API for completions, chat and embeddings, and a page to write in."""
    import asyncio

    from launcher.engine.leader import follow
    from launcher.preflight.stages import Preflight
    from launcher.runtime.process_group import ProcessGroup
    from launcher.server import app
    from launcher.server.listener import address_of, listen
    from launcher.server.loading import answering_while_loading
    from launcher.server.metrics import Metrics
    from launcher.server.served_model import ServedModel

    preflight = Preflight(
        ModelOptions(config, checkpoint, step, revision, tokenizer, adapter, generation_config),
        RunOptions(precision, devices, mesh, batch, context, wait, coordinator, processes, process_id),
    )
    group = ProcessGroup.of(preflight.run)
    if not group.is_first:
        model, work = _load(preflight)
        log.info("running the batches of process 0")
        follow(model.engine(work), group)
        return
    listener, access = listen(host, port, api_key, allow_anyone, allow_origin or (), allow_host or ())
    with listener:
        if quiet and port == 0:  # or nobody could find it
            log.warning("the address is %s", address_of(listener))
        metrics = Metrics()
        with answering_while_loading(listener, access, metrics):
            model, work = _load(preflight)
            served = ServedModel(model, _public_name(config), work, preflight.saved_tokenizer)
        asyncio.run(app.serve(served, listener, access, metrics, max_queue))


def _load(preflight: "Preflight") -> tuple["Model", "Work"]:
    from launcher.engine.startup import start_model
    from launcher.mesh.shapes import Work
    from launcher.preflight.admission import check_devices

    check_devices(preflight)
    if preflight.context < 3:
        raise InputError(f"--context {preflight.context} has no room for a completion. Use 3 or more.")
    work = Work(preflight.run.batch or _PLANNED_SEQUENCES, preflight.context, scoring=True)
    model = start_model(preflight, work, "serve", progress)
    _warm_up(model, work)
    return model, work


def _warm_up(model: "Model", work: "Work") -> None:
    """Runs each kind of sampling, so that no client's request pauses the batch for the compiler."""
    for options in _WARM_UPS:
        params = SamplingParams.from_keywords({"max_new_tokens": 2, "ignore_eos": True, **options})
        sequence = model.new_sequence([0], 0, model.input_processor(params))
        list(model.run([sequence], work))


def _public_name(config: str) -> str:
    """The model's name for clients, who have no business with this machine's folders, nor with a URL's signature."""
    from launcher.checkpoints.addresses import without_secrets

    path = os.path.expanduser(config)
    if os.path.exists(path):
        return os.path.basename(os.path.abspath(path))
    return without_secrets(config)
