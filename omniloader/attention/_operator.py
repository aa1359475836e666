"""Attention over branches as one operator, since a compiler cannot trace what follows the lengths.

The operator runs autograd inside, and hands its backward pass that graph on a small tensor, the
ticket. So any kernel's own backward pass is used, and the graph is freed with the ticket.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from omniloader.attention._kernels import branches_of

# A CUDA graph would replay the lengths that it was captured with.
_OPTIONS: Any = {"tags": torch.Tag.cudagraph_unsafe} if torch.__version__ >= "2.8" else {}


def compiled_attention(q: Tensor, k: Tensor, v: Tensor, layout: Tensor, *options: Any) -> Tensor:
    """Do what `Branches.attend` does with `options`, the last of which is the dropout."""
    # Under gradient checkpointing the operator runs twice, and must drop the same weights.
    seed = torch.randint(2**62, ()) if options[-1] else None
    trains = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    return _forward(q, k, v, layout, seed, trains, *options)[0]


@torch.library.custom_op(
    "omniloader::packed_attention",
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor v, Tensor layout, Tensor? seed, bool trains, "
    "bool causal, SymInt? window, float? scale, float dropout) -> (Tensor, Tensor)",
    **_OPTIONS,
)
def _forward(
    q: Tensor, k: Tensor, v: Tensor, layout: Tensor, seed: Any, trains: bool, *options: Any
) -> Any:
    branches = branches_of(layout.numpy().tobytes(), len(q), q.device)
    ticket: Any = torch.zeros(1, dtype=torch.int64, device="cpu")
    with _seeded(seed, q.device):
        if not trains:
            return branches.attend(q, k, v, *options).contiguous(), ticket
        with _autograd():  # on copies, since the compiler reuses the memory of what it sees
            q, k, v = (x.detach().clone().requires_grad_() for x in (q, k, v))
            output = branches.attend(q, k, v, *options)
    ticket.untyped_storage().graph = output, (q, k, v)
    return output.detach().clone(memory_format=torch.contiguous_format), ticket


@torch.library.custom_op(
    "omniloader::packed_attention_backward",
    mutates_args=(),
    schema="(Tensor grad, Tensor ticket, Tensor? seed, SymInt heads, SymInt size) "
    "-> (Tensor, Tensor, Tensor)",
    **_OPTIONS,
)
def _gradients(grad: Tensor, ticket: Any, seed: Any, heads: int, size: int) -> Any:
    output, inputs = ticket.untyped_storage().graph
    with _autograd():
        gradients = torch.autograd.grad(output, inputs, grad.contiguous(), retain_graph=True)
    return tuple(each.contiguous() for each in gradients)


@_forward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Any:
    return q.new_empty(*q.shape[:2], v.shape[2]), torch.empty(1, dtype=torch.int64, device="cpu")


@_gradients.register_fake
def _(grad: Tensor, ticket: Tensor, seed: Any, heads: int, size: int) -> Any:
    total, query_heads, value_size = grad.shape
    shapes = (query_heads, size), (heads, size), (heads, value_size)
    return tuple(grad.new_empty(total, *shape) for shape in shapes)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    # torch 2.4 cannot compile a checkpoint whose backward pass leaves out a draw, such as the seed.
    ctx.save_for_backward(output[1], inputs[4])
    ctx.key_shape = inputs[1].shape[1:]


def _backward(ctx: Any, grad: Tensor, _: Any) -> Any:
    return *_gradients(grad, *ctx.saved_tensors, *ctx.key_shape), *[None] * 7


_forward.register_autograd(_backward, setup_context=_save)


@contextmanager
def _autograd() -> Iterator[None]:
    """Switch autograd back on inside an operator, out of sight of an outer checkpoint's hooks."""
    keys: Any = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
    ):
        yield


@contextmanager
def _seeded(seed: Tensor | None, device: torch.device) -> Iterator[None]:
    if seed is None:
        yield
        return
    is_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if is_cpu else [device], device_type=device.type):
        (torch.default_generator if is_cpu else getattr(torch, device.type)).manual_seed(int(seed))
        yield
