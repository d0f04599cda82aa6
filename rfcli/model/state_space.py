"""Stand-ins in plain PyTorch for causal-conv1d and mamba-ssm, with the names and layouts that those document."""

from math import ceil, log
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rfcli.model.kernels import refuse_arguments

_MAMBA = "mamba_ssm.Mamba"


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """A depthwise convolution on (batch, channels, steps). It reads no step with another `seq_idx`."""
    past, steps = weight.shape[1] - 1, x.shape[-1]
    whole = F.pad(x, (past, 0)) if initial_states is None else torch.cat([initial_states, x], -1)
    if seq_idx is None:
        result = _activated(_depthwise(whole, weight, bias), activation)
    else:
        refuse_arguments(initial_states=initial_states, return_final_states=return_final_states)
        own, earlier = seq_idx[:, None], F.pad(seq_idx[:, None], (past, 0), value=-1)
        result = x.new_zeros(()) if bias is None else bias[:, None]
        for tap in range(past + 1):
            is_same = earlier[..., tap : tap + steps] == own
            result = result + weight[:, tap, None] * whole[..., tap : tap + steps].masked_fill(~is_same, 0)
        result = _activated(result, activation).masked_fill(own < 0, 0).to(x.dtype)  # Below 0 marks padding.
    if not return_final_states:
        return result
    final = whole[..., steps:]
    return result, final.clone() if final_states_out is None else final_states_out.copy_(final)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """The same convolution on new steps. It shifts them into `conv_state`."""
    refuse_arguments(cache_seqlens=cache_seqlens, conv_state_indices=conv_state_indices)
    new = x if x.dim() == 3 else x[..., None]
    whole = torch.cat([conv_state, new], -1)
    conv_state.copy_(whole[..., new.shape[-1] :])
    return _activated(_depthwise(whole, weight, bias)[..., -new.shape[-1] :], activation).reshape(x.shape)


def _depthwise(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.conv1d(x.to(weight.dtype), weight[:, None], bias, groups=len(weight)).to(x.dtype)


def _activated(x: Tensor, activation: str | None) -> Tensor:
    refuse_arguments(activation=activation not in (None, "silu", "swish"))
    return F.silu(x) if activation else x


def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """On (batch, channels, steps): `state = exp(delta A) state + delta B u`, and `y = (C state + D u) silu(z)`."""
    refuse_arguments(A=A.is_complex())
    wide = torch.promote_types(u.dtype, torch.float32)
    delta = delta.to(wide) if delta_bias is None else delta.to(wide) + delta_bias[:, None]
    delta = F.softplus(delta) if delta_softplus else delta
    decays = (delta[:, :, None] * A[..., None]).exp()
    drives = (delta * u)[:, :, None] * _by_channel(B, len(A))
    state, states = drives.new_zeros(drives.shape[:-1]), []
    for decay, drive in zip(decays.unbind(-1), drives.unbind(-1)):
        state = torch.addcmul(drive, decay, state)
        states.append(state)
    result = (torch.stack(states, -1) * _by_channel(C, len(A))).sum(2)
    result = result if D is None else result + D[:, None] * u
    result = (result if z is None else result * F.silu(z)).to(u.dtype)
    return (result, state) if return_last_state else result


def _by_channel(matrix: Tensor, channels: int) -> Tensor:
    """Lays B or C out as (batch, channels, states, steps). It is fixed, shared by all channels, or by a group."""
    if matrix.dim() == 2:
        return matrix[..., None]
    return matrix[:, None] if matrix.dim() == 3 else matrix.repeat_interleave(channels // matrix.shape[1], 1)


def mamba_inner_fn(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None,
    delta_softplus: bool = True,
    checkpoint_lvl: int = 1,  # It says what the backward pass computes anew.
) -> Tensor:
    """Mamba's block after its first projection, from (batch, 2 channels, steps) to (batch, steps, width)."""
    weights = conv1d_weight, conv1d_bias, x_proj_weight, delta_proj_weight
    scanned = mamba_inner_fn_no_out_proj(xz, *weights, A, B, C, D, delta_bias, B_proj_bias, C_proj_bias, delta_softplus)
    return F.linear(scanned.mT, out_proj_weight, out_proj_bias)


def mamba_inner_fn_no_out_proj(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None,
    delta_softplus: bool = True,
) -> Tensor:
    """The same before its last projection, as (batch, channels, steps). Only Vision Mamba's fork offers it."""
    (x, z), rank, states = xz.chunk(2, 1), delta_proj_weight.shape[1], A.shape[1]
    x = F.silu(_depthwise(F.pad(x, (conv1d_weight.shape[-1] - 1, 0)), conv1d_weight[:, 0], conv1d_bias))
    projected = F.linear(x.mT, x_proj_weight)

    def selected(part: Tensor, bias: Tensor | None) -> Tensor:
        return (part if bias is None else part + bias).mT

    B = selected(projected[..., rank : rank + states], B_proj_bias) if B is None else B
    C = selected(projected[..., -states:], C_proj_bias) if C is None else C
    delta = F.linear(projected[..., :rank], delta_proj_weight).mT
    scanned = selective_scan_fn(x, delta, A, B, C, D, z, delta_bias, delta_softplus)
    assert isinstance(scanned, Tensor)
    return scanned


class Mamba(nn.Module):
    """Mamba's block on (batch, steps, width). Its weights have the package's names, so a checkpoint loads.

    The last three arguments are those of Vision Mamba's fork, in which `v2` adds a scan from the end to the start.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 16,
        d_conv: int = 4,
        expand: float = 2,
        dt_rank: int | str = "auto",
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        *,
        conv_bias: bool = True,
        bias: bool = False,
        use_fast_path: bool = True,  # It chooses between two kernels with the same result.
        layer_idx: int | None = None,
        device: Any = None,
        dtype: Any = None,
        bimamba_type: str = "none",
        if_divide_out: bool = False,
        init_layer_scale: float | None = None,
    ) -> None:
        super().__init__()
        self.is_bidirectional, self.if_divide_out = bimamba_type == "v2", if_divide_out
        # Off the fast path, the fork leaves out the second scan.
        refuse_arguments(
            _MAMBA, bimamba_type=bimamba_type == "v1", use_fast_path=self.is_bidirectional and not use_fast_path
        )
        inner, rank = int(expand * d_model), ceil(d_model / 16) if dt_rank == "auto" else int(dt_rank)
        self.d_model, self.d_state, self.d_conv, self.expand = d_model, d_state, d_conv, expand
        self.d_inner, self.dt_rank, self.layer_idx = inner, rank, layer_idx
        self.in_proj = nn.Linear(d_model, 2 * inner, bias, device, dtype)
        for way in ("", "_b") if self.is_bidirectional else ("",):
            conv = nn.Conv1d(inner, inner, d_conv, groups=inner, bias=conv_bias, device=device, dtype=dtype)
            self.add_module(f"conv1d{way}", conv)
            self.add_module(f"x_proj{way}", nn.Linear(inner, rank + 2 * d_state, False, device, dtype))
            self.add_module(f"dt_proj{way}", dt_proj := nn.Linear(rank, inner, True, device, dtype))
            dt_proj.bias.data.uniform_(log(dt_min), log(dt_max))  # Far below 0, softplus is close to exp.
            rates = torch.arange(1.0, d_state + 1, device=device).log().repeat(inner, 1)
            self.register_parameter(f"A{way}_log", nn.Parameter(rates))
            self.register_parameter(f"D{way}", nn.Parameter(torch.ones(inner, device=device)))
        self.out_proj = nn.Linear(inner, d_model, bias, device, dtype)
        self.gamma = None
        if init_layer_scale is not None:
            self.gamma = nn.Parameter(init_layer_scale * torch.ones(d_model, device=device))

    def forward(self, hidden_states: Tensor, inference_params: Any = None) -> Tensor:
        refuse_arguments(_MAMBA, inference_params=inference_params)
        xz = self.in_proj(hidden_states).mT
        scanned = self._scanned(xz, "")
        if self.is_bidirectional:
            scanned = scanned + self._scanned(xz.flip(-1), "_b").flip(-1)
            scanned = scanned / 2 if self.if_divide_out else scanned
        result = F.linear(scanned.mT, self.out_proj.weight, self.out_proj.bias)
        return result if self.gamma is None else result * self.gamma

    def _scanned(self, xz: Tensor, way: str) -> Tensor:
        conv, x_proj, dt_proj = (getattr(self, name + way) for name in ("conv1d", "x_proj", "dt_proj"))
        A, D = -getattr(self, f"A{way}_log").exp(), getattr(self, f"D{way}")
        weights = conv.weight, conv.bias, x_proj.weight, dt_proj.weight
        return mamba_inner_fn_no_out_proj(xz, *weights, A, D=D, delta_bias=dt_proj.bias)


class GenerationMixin:
    """A base class that model code imports. It only adds `generate`, which rfcli never calls."""
