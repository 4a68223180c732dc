"""`mpicoll run torch-lm`: fine-tunes a Hugging Face causal language model with DDP or FSDP2."""

import os
from argparse import Namespace
from typing import Any

import numpy as np

import mpicoll
from mpicoll import train
from mpicoll.errors import InputError
from mpicoll.jobs import data, loop, progress

try:
    import torch
    import torch.distributed as dist
    import transformers
except ImportError as error:
    raise InputError(f"torch-lm needs mpicoll's `torch` extra ({error})") from None

from mpicoll.torch.state import TorchState

_MOST_HELD_OUT = 16  # samples


def _load(options: Namespace) -> tuple[Any, Any]:
    """The model, and the text as rows of tokens."""
    try:
        text = data.read_text(options.data).decode() if options.data else data.documentation()
    except OSError as error:
        raise InputError(f"cannot read {options.data}: {error.strerror}") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    except Exception as error:
        raise InputError(f"cannot load the model {options.model}: {str(error).splitlines()[0]}") from None
    if options.context > (limit := getattr(model.config, "max_position_embeddings", options.context)):
        raise InputError(f"--context {options.context} is above the model's {limit} positions")
    tokens = torch.tensor(tokenizer(text)["input_ids"])
    if (rows := len(tokens) // (options.context + 1)) < 2:
        raise InputError(f"the text has {len(tokens)} tokens, too few for two samples of --context {options.context}")
    # Without dropout the result depends on neither the rank count nor a resume.
    return model.eval(), tokens[: rows * (options.context + 1)].view(rows, -1)


def distribute(model: Any, parallel: str, device: torch.device, group: Any = None) -> Any:
    if parallel == "ddp":
        return torch.nn.parallel.DistributedDataParallel(
            model.to(device), process_group=group, gradient_as_bucket_view=True
        )
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    mesh = DeviceMesh.from_group(group or dist.group.WORLD, device.type)
    for module in list(model.modules()):
        if type(module).__name__ in (model._no_split_modules or ()):
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def run(comm: mpicoll.Communicator, options: Namespace) -> dict[str, Any]:
    preemption = train.Preemption(comm)
    torch.set_num_threads(progress.own_cores(comm))
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if comm.device == "gpu" and not torch.cuda.is_available():
        raise InputError("this build of torch cannot use the GPUs: install a CUDA build, or pass --device cpu")
    device = torch.device("cuda", torch.cuda.current_device()) if comm.device == "gpu" else torch.device("cpu")
    model, samples = train.on_every_rank(comm, lambda: _load(options))
    held_out = min(max(len(samples) // 10, 1), _MOST_HELD_OUT)
    training, test = samples[:-held_out], samples[-held_out:]

    dist.init_process_group("mpicoll")
    wrapped = distribute(model, options.parallel, device)
    optimizer = torch.optim.AdamW(wrapped.parameters(), options.lr, fused=True)
    state = TorchState(comm, model, optimizer)
    progress.say(
        comm,
        f"{options.model} by {options.parallel} on {len(training)} samples, "
        f"{comm.size} x {comm.device} ({comm.device_reason})",
    )

    def predict(rows: Any, indices: Any) -> tuple[Any, Any, bool]:
        """A rank with no samples runs one all the same, since every rank must take part."""
        own = np.array_split(indices, comm.size)[comm.rank]
        tokens = rows[own if len(own) else indices[:1]].to(device)
        return (wrapped(tokens[:, :-1], use_cache=False).logits.flatten(0, 1), tokens[:, 1:].flatten(), len(own) > 0)

    def step() -> float:
        batch = data.batch_indices(len(training), options.seed, int(state.progress.samples_seen), options.batch)
        logits, targets, counts = predict(training, batch)
        loss = (
            torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
            * counts
            / (options.batch * options.context)
        )
        (loss * comm.size).backward()  # DDP and FSDP2 take the mean over the ranks
        optimizer.step()
        optimizer.zero_grad()
        state.advance(options.batch)
        return float(comm.all_reduce(loss.item()))

    result = loop.train_until(state, options, step, preemption)
    with torch.no_grad():
        logits, targets, counts = predict(test, np.arange(held_out))
        accuracy = comm.all_reduce(int((logits.argmax(dim=1) == targets).sum()) * counts) / (held_out * options.context)
    dist.destroy_process_group()
    return result | {"accuracy": accuracy, "parallel": options.parallel}
