"""What lets the GPU's routes run on a CPU: the documented behaviour of its operators, and Triton's interpreter."""

import itertools
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import torch

from app.compat.operators import with_autograd


def _attend(q, k, v, cu_q, cu_k, scale, before, after, top_left=False):
    """Rows outside every segment are not a number, as if nothing had written them."""
    outputs, lses = [], []
    queries = q[: cu_q[-1]].float().split(cu_q.diff().tolist())
    repeated = (t[: cu_k[-1]].float().repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))
    for own, keys, values in zip(queries, *(t.split(cu_k.diff().tolist()) for t in repeated), strict=True):
        age = torch.arange(len(own))[:, None] - torch.arange(len(keys)) + (0 if top_left else len(keys) - len(own))
        visible = ((age >= -after) | (after < 0)) & ((age <= before) | (before < 0))
        scores = (torch.einsum("qhd,khd->hqk", own, keys) * scale).masked_fill(~visible, -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(dim=-1), values))
        lses.append(scores.logsumexp(dim=-1))
    outputs.append(torch.full((len(q) - int(cu_q[-1]), *outputs[0].shape[1:]), torch.nan))
    return torch.cat(outputs), torch.cat(lses, dim=1)


def _differentiate(grad, q, k, v, output, lse, *arguments):
    """As the kernels do, this takes the weights from the given log-sum-exp, and their row sums from the output."""
    with with_autograd():
        inputs = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
        again, own_lse = _attend(*inputs, *arguments)
        rows = lse.shape[1]
        shares = (own_lse - lse).exp().T[..., None]
        return torch.autograd.grad(shares * (again[:rows] - output[:rows].float()), inputs, grad[:rows].float())


def _flash_forward(
    q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, scale, window_size_left, window_size_right
):
    assert cu_q.dtype == cu_k.dtype == torch.int32 and (cu_q[-1], cu_k[-1]) == (len(q), len(k))
    assert (max_q, max_k) == (np.diff(cu_q).max(), np.diff(cu_k).max()) and not dropout
    assert causal == ((window_size_left, window_size_right) == (-1, 0))
    output, lse = _attend(q, k, v, cu_q, cu_k, scale, window_size_left, window_size_right)
    return output.to(q.dtype), lse, None, None, None


def _flash_backward(*arguments, scale, window_size_left, window_size_right):
    return _differentiate(*arguments[:8], scale, window_size_left, window_size_right)


def _cudnn_forward(q, k, v, bias, cu_q, cu_k, max_q, max_k, with_lse, dropout, causal, scale):
    assert cu_q is cu_k and max_q == max_k >= np.diff(cu_q).max() and causal and with_lse and bias is None
    output, lse = _attend(q, k, v, cu_q, cu_k, scale, -1, 0, top_left=True)
    return output.to(q.dtype), lse


def _cudnn_backward(grad, q, k, v, output, lse, seed, offset, bias, cu_q, cu_k, max_q, max_k, dropout, causal, scale):
    return _differentiate(grad, q, k, v, output, lse, cu_q, cu_k, scale, -1, 0, True)


@contextmanager
def cuda_attention():
    """Stands in for the four CUDA operators. Each call must fit the real operator's schema."""
    stand_ins = {
        "_flash_attention_forward": _flash_forward,
        "_flash_attention_backward": _flash_backward,
        "_cudnn_attention_forward": _cudnn_forward,
        "_cudnn_attention_backward": _cudnn_backward,
    }

    def checked(schema, stand_in):
        def call(*args, **kwargs):
            assert _fits(schema, args, kwargs), schema
            return stand_in(*args, **kwargs)

        return call

    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            schema = getattr(torch.ops.aten, name).default._schema
            stack.enter_context(mock.patch.object(torch.ops.aten, name, checked(schema, stand_in)))
        for name in ("activate_flash_attention_impl", "restore_flash_attention_impl"):
            stack.enter_context(mock.patch.object(torch.nn.attention, name, create=True))
        stack.enter_context(mock.patch("app.compat.attention._flash_in_use", None))
        yield


def _fits(schema, args, kwargs):
    kinds = {"Tensor": torch.Tensor | None, "int": int, "float": float, "bool": bool}
    positional = [argument for argument in schema.arguments if not argument.kwarg_only]
    required = sum(not argument.has_default_value() for argument in positional)
    types = (kinds[str(argument.type).removeprefix("Optional[").rstrip("]")] for argument in positional)
    named = {argument.name for argument in schema.arguments}
    return required <= len(args) <= len(positional) and all(map(isinstance, args, types)) and set(kwargs) <= named


def linear_attention(calls):
    """Stands in for flash-linear-attention's kernels with their recurrences, and lists each call's lengths."""

    def kernel(q, k, v, g, beta=None, *, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu, **options):
        """States are [sequences, heads, K, V]. With `beta` this is the delta rule, and without it simple GLA."""
        assert len(q) == 1 and output_final_state and cu_seqlens.equal(cu_seqlens_cpu) and cu_seqlens[-1] == q.shape[1]
        calls.append(cu_seqlens.diff().tolist())
        if options.get("use_qk_l2norm_in_kernel"):
            q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        outputs, last = [], []
        for number, bounds in enumerate(itertools.pairwise(cu_seqlens.tolist())):
            state = torch.zeros(*k.shape[2:], v.shape[3]) if initial_state is None else initial_state[number]
            for at in range(*bounds):
                state, value = state * g[0, at].exp().view(len(state), -1, 1), v[0, at]
                if beta is not None:
                    value = beta[0, at, :, None] * (value - torch.einsum("hk,hkv->hv", k[0, at], state))
                state = state + k[0, at, :, :, None] * value[:, None]
                outputs.append(torch.einsum("hk,hkv->hv", q[0, at], state) * options.get("scale", q.shape[3] ** -0.5))
            last.append(state)
        return torch.stack(outputs)[None], torch.stack(last)

    return kernel


def let_liger_be_interpreted():
    """The interpreter has no libdevice, and passes a kernel Python's floats where a GPU passes Triton's."""
    import triton.language as tl
    from liger_kernel.ops import geglu, rms_norm
    from triton.runtime import interpreter

    rms_norm.rsqrt = lambda value: tl.rsqrt(value)
    geglu.tanh = lambda value: 2 / (1 + tl.exp(-2 * value)) - 1
    convert = interpreter._implicit_cvt

    def with_floats(value):
        if not isinstance(value, float):
            return convert(value)
        return tl.tensor(interpreter.TensorHandle(np.array([value], dtype=np.float32), tl.float32), tl.float32)

    interpreter._implicit_cvt = with_floats
