"""Rows for the operators that operations.py does not call. Each acts along time if it can."""

import torch
import torch.nn.functional as F
from operations import recurrence, steps_apart
from torch import nn
from traced import Apply, C, over_steps, seeded

aten = torch.ops.aten


def ahead(x):
    return F.pad(x, (-1, 1))


def as_image(function):
    """Runs `function` with the channels as the height."""
    return lambda x: function(x[:, None]).flatten(1, -2)


def as_volume(function):
    return lambda x: function(x.unflatten(1, (1, 2, 2))).flatten(1, -2)


def each_window(function):
    """Runs `function` on the last dimension of windows of three steps."""

    def windowed(x):
        result = function(F.pad(x, (1, 1)).unfold(-1, 3, 1))
        return (sum(result) if isinstance(result, tuple) else result).to(x.dtype)

    return windowed


def written(change):
    return lambda x: change(x.clone(), x)


def even(x):
    return torch.arange(0, x.shape[-1] - 1, 2)


def halves(x):
    return x.shape[-1] // 2


def complex_of(x):
    return torch.complex(x, ahead(x))


def masked_scores(x):
    return torch.tanh(x.mT @ x).masked_fill(steps_apart(x, 2) < 0, -torch.inf)


def weigh(x, weights):
    return x @ weights.mT


def ones(x, *shape):
    return torch.arange(1.0, 1 + torch.Size(shape).numel(), dtype=x.dtype).view(shape)


def blanks(x):
    made = [torch.empty_like(x).zero_(), x.new_empty(1).fill_(1), x.new_empty_strided((1,), (1,)).zero_()]
    made += [torch.ones_like(x), torch.full_like(x, 2), x.new_ones(1), x.new_full((1,), 2)]
    made += [0 * noise for noise in (torch.rand_like(x), torch.randn_like(x), torch.randint_like(x, 5))]
    return ahead(x) + sum(made)


def seeded_draw(function):
    return lambda x: seeded(lambda: function(x))


def _local():
    windowed = {
        **{name: (lambda w, name=name: getattr(w, name)(-1)) for name in ("amin", "argmax", "argmin", "logsumexp")},
        **{name: (lambda w, name=name: getattr(w, name)(-1)) for name in ("min", "median", "nanmedian", "mode")},
        **{name: (lambda w, name=name: getattr(w, name)(-1)) for name in ("nanmean", "nansum", "prod", "var")},
        "aminmax": lambda w: w.aminmax(dim=-1),
        "all": lambda w: (w > -1).all(-1),
        "any": lambda w: (w > 1).any(-1),
        "count_nonzero": lambda w: w.relu().count_nonzero(-1),
        "kthvalue": lambda w: w.kthvalue(2, -1).values,
        "norm": lambda w: aten.norm(w, 3, [-1]),
        "std_mean": lambda w: torch.std_mean(w, -1),
        "var_mean": lambda w: torch.var_mean(w, -1),
        "topk": lambda w: w.topk(2).values.sum(-1),
        "argsort": lambda w: w.argsort(-1)[..., 0],
    }
    pointwise = {
        **{name: getattr(F, name) for name in ("celu", "gelu", "silu", "hardshrink", "softshrink", "hardsigmoid")},
        **{name: getattr(F, name) for name in ("hardtanh", "leaky_relu", "softplus")},
        "threshold": lambda x: F.threshold(x, 0.1, 2),
        "rrelu": lambda x: aten.rrelu_with_noise(x, torch.zeros_like(x)),
        "detach": lambda x: x.detach(),
        "lift": lambda x: aten.lift_fresh_copy(aten.lift_fresh(x)),
        "negated view": lambda x: aten._neg_view(x).resolve_neg(),
        "bucketize": lambda x: torch.bucketize(x, torch.linspace(-2, 2, 9, dtype=x.dtype)).to(x.dtype),
        "floor_divide": lambda x: x // 0.1,
        "isin": lambda x: torch.isin(x.sign(), 1).to(x.dtype),
        "max and min of two": lambda x: torch.max(x, ahead(x)) + 2 * torch.min(x, ahead(x)),
        "quantize": lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -99, 99),
        "quantize per channel": lambda x: torch.fake_quantize_per_channel_affine(
            x, torch.full((C,), 0.1), torch.zeros(C, dtype=torch.int32), 1, -99, 99
        ),
        "bernoulli": seeded_draw(lambda x: x.sigmoid().bernoulli()),
        "normal": seeded_draw(lambda x: torch.normal(x, 1)),
        "dropout": seeded_draw(lambda x: torch.native_dropout(x, 0.01, True)[0]),
        "polar": lambda x: torch.polar(x.abs(), ahead(x)).real,
        "conjugate": lambda x: complex_of(x).conj().resolve_conj().abs(),
        "view_as_complex": lambda x: torch.view_as_complex(torch.stack([x, ahead(x)], -1)).abs(),
        "one_hot": lambda x: F.one_hot((x[:, 0] > 0).long(), 2).mT.to(x.dtype),
        "embedding": lambda x: F.embedding((x[:, 0] > 0).long(), ones(x, 2, 3)).mT,
        "blank tensors": blanks,
    }
    pads = {
        f"{mode}_pad{rank}d": wrap(
            lambda x, name=f"{mode}_pad{rank}d", n=rank: getattr(aten, name)(x, [2] + [0] * (2 * n - 1))
        )
        for mode in ("reflection", "replication")
        for rank, wrap in enumerate((lambda function: function, as_image, as_volume), 1)
    }
    return {
        **{name: each_window(function) for name, function in windowed.items()},
        **pointwise,
        **pads,
        "constant_pad_nd": lambda x: torch.constant_pad_nd(x, (2, -1)),
        "convolution": lambda x: torch.convolution(x, ones(x, 2, C, 3), None, [2], [1], [1], False, [0], 1),
        "_convolution": lambda x: aten._convolution(
            x, ones(x, C, 2, 3), None, [2], [1], [1], True, [1], 1, False, False, False, False
        ),
        "max_pool1d_with_indices": lambda x: F.max_pool1d(x, 3, 2, return_indices=True)[0],
        "max_pool2d_with_indices": as_image(lambda x: F.max_pool2d(x, (1, 3), 2, return_indices=True)[0]),
        "max_pool3d_with_indices": as_volume(lambda x: F.max_pool3d(x, (1, 1, 3), 2, return_indices=True)[0]),
        "avg_pool3d": as_volume(lambda x: F.avg_pool3d(x, (1, 2, 3), 1)),
        **{
            name: wrap(
                lambda x, name=name: first(getattr(aten, name)(x[..., : 2 * halves(x)], [*x.shape[2:-1], halves(x)]))
            )
            for rank, wrap in ((2, as_image), (3, as_volume))
            for name in (f"adaptive_avg_pool{rank}d", f"_adaptive_avg_pool{rank}d", f"adaptive_max_pool{rank}d")
        },
        **{
            f"{mode} {rank}-D": wrap(lambda x, mode=mode: F.interpolate(x, scale_factor=1.5, mode=mode))
            for mode in ("nearest", "nearest-exact")
            for rank, wrap in ((2, as_image), (3, as_volume))
        },
        "addmm": lambda x: torch.addmm(ahead(x)[0], ones(x, C, C), x[0])[None],
        "mm and t": lambda x: torch.mm(x[0].t(), ones(x, C, 2)).t()[None],
        "mv": lambda x: torch.mv(x[0].T, ones(x, C))[None, None],
        "addmv": lambda x: torch.addmv(ahead(x)[0, 0], x[0].T, ones(x, C))[None, None],
        "cdist": lambda x: torch.cdist(x.mT, ones(x, 1, 3, C)).mT,
        "diagonal": lambda x: (x.mT @ ahead(x)).diagonal(0, 1, 2)[:, None],
        "channel_shuffle": lambda x: F.channel_shuffle(torch.cat([x, ahead(x)], 1), 2)[:, :2],
        "native_channel_shuffle": lambda x: F.native_channel_shuffle(torch.cat([x, ahead(x)], 1), 2)[:, :1],
        "unsafe views": lambda x: aten._reshape_alias(
            aten._unsafe_view(ahead(x), [-1, x.shape[2]]), x.shape, x.stride()
        ),
        "split_with_sizes": lambda x: x.split_with_sizes([1, x.shape[2] - 3, 2], 2)[1],
        "unsafe_split": lambda x: torch.cat([x, ahead(x)], 1).unsafe_split(C, 1)[1],
        "unsafe_split_with_sizes": lambda x: x.unsafe_split_with_sizes([2, x.shape[2] - 2], 2)[1],
        "_unsafe_index": lambda x: aten._unsafe_index(x, [None, None, even(x)]),
        "_index_put_impl": written(lambda y, x: aten._index_put_impl_(y, [None, None, even(x)], x[..., 1::2])),
        "scatter": lambda x: x.scatter(2, even(x).expand(len(x), C, -1), x[..., 1::2]),
        "scatter_add": lambda x: x.scatter_add(1, torch.zeros(x.shape, dtype=torch.long), ahead(x)),
        "scatter_reduce": lambda x: x.scatter_reduce(1, torch.zeros(x.shape, dtype=torch.long), ahead(x), "mean"),
        "index_add": lambda x: x.index_add(1, torch.arange(C).flip(0), ahead(x)),
        "index_fill": lambda x: F.avg_pool1d(x.index_fill(2, even(x), 0), 3, 2, 1),
        "select_scatter": lambda x: x.select_scatter(ahead(x)[:, 0], 1, 2),
        "slice_scatter": lambda x: x.slice_scatter(x[..., :-2], 2, 2),
        "zero and fill": written(lambda y, x: (y[:, 0].zero_(), y[:, 1].fill_(2), ahead(y))[2]),
    }


def _per_step():
    """Losses, draws and norms that work on each step by itself, or on it and the next."""

    def chances(x):
        return (x / 400).sigmoid()

    def classes(x):
        return (ahead(x)[:, 0] * 1009).long() % C

    losses = ("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy_with_logits")
    statistics = (torch.zeros(C, dtype=torch.float64), torch.ones(C, dtype=torch.float64))
    return {
        **{name: lambda x, name=name: getattr(F, name)(x, ahead(x), reduction="none") for name in losses},
        "binary_cross_entropy": lambda x: F.binary_cross_entropy(chances(x), chances(ahead(x)), reduction="none"),
        "nll_loss": lambda x: F.nll_loss(x[0].T, classes(x)[0], reduction="none")[None, None],
        "cross_entropy": lambda x: F.cross_entropy(x, classes(x), reduction="none")[:, None],
        "bilinear": over_steps(lambda x, layer: layer(x, ahead(x.mT).mT), nn.Bilinear(C, C, 2)),
        "_cdist_forward": lambda x: aten._cdist_forward(x.mT, ones(x, 1, 3, C), 2, None).mT,
        "_grouped_mm": lambda x: (
            torch._grouped_mm(
                x[0].T.float().contiguous(), ones(x, 2, C, C).float(), torch.tensor([8, x.shape[-1]], dtype=torch.int32)
            )
            .T[None]
            .to(x.dtype)
        ),
        "searchsorted": lambda x: torch.searchsorted(ones(x, 9) / 2 - 2, x.contiguous()).to(x.dtype),
        "isin a table": lambda x: torch.isin(x.sign(), ones(x, 2)).to(x.dtype),
        "where with numbers": lambda x: (
            (x > 0).where(ahead(x) > 0, x < 9) + torch.where(x > 0, 1, 0) + torch.where(x > 0, 1, x)
        ),
        "native_layer_norm": over_steps(lambda x: sum(torch.native_layer_norm(x, [C], None, None, 1e-5))),
        "native_batch_norm": lambda x: torch.native_batch_norm(
            x, None, None, *(own.to(x) for own in statistics), False, 0, 1e-5
        )[0],
        "_native_batch_norm_legit_no_training": lambda x: aten._native_batch_norm_legit_no_training(
            x, None, None, *(own.to(x) for own in statistics), 0, 1e-5
        )[0],
    }


def _moves():
    def unpooled(pool, unpool, kernel):
        return lambda x: unpool(*pool(x, kernel, return_indices=True), kernel, output_size=x.shape[2:])

    def in_pairs(add):
        return lambda x: add(x[..., 1::2], torch.arange(2 * halves(x)) // 2, x[..., : 2 * halves(x)])

    def shrunk(mode, factor):
        return as_image(lambda x: F.interpolate(x, None, (1, factor), mode, antialias=True))

    return {
        "max_unpool1d": unpooled(F.max_pool1d, F.max_unpool1d, 2),
        "max_unpool2d": as_image(unpooled(F.max_pool2d, F.max_unpool2d, (1, 3))),
        "max_unpool3d": as_volume(unpooled(F.max_pool3d, F.max_unpool3d, (1, 2, 2))),
        **{
            f"antialiased {mode} by {factor}": shrunk(mode, factor)
            for mode in ("bilinear", "bicubic")
            for factor in (0.25, 0.5, 0.75, 2)
        },
        "index_add along time": in_pairs(lambda y, places, x: y.index_add(2, places, x)),
        "index_reduce": in_pairs(lambda y, places, x: y.index_reduce(2, places, x, "mean")),
        "scatter_add along time": in_pairs(lambda y, places, x: y.scatter_add(2, places.expand(x.shape), x)),
        "index_put that adds": in_pairs(lambda y, places, x: aten.index_put(y, [None, None, places], x, True)),
        "diagonal_scatter": over_steps(lambda x: x.diag_embed().diagonal_scatter(ahead(x.mT).mT, 0, 2, 3).sum(-1)),
        "take": lambda x: x.take(torch.arange(x.numel()).view(x.shape)[..., 1::2]),
        "masked_scatter": lambda x: x.masked_scatter(torch.arange(C)[:, None] == 0, ahead(x)),
        "a masked transposed kernel": Apply(
            lambda x, conv: F.conv_transpose1d(x, conv.weight * x.new_tensor([1, 0, 0, 1, 1]), stride=2),
            nn.ConvTranspose1d(C, C, 5),
        ),
    }


def packed(rnn):
    def run(x, rnn):
        sequence = nn.utils.rnn.pack_padded_sequence(x, [x.shape[1]] * len(x), batch_first=True)
        return nn.utils.rnn.pad_packed_sequence(rnn(sequence)[0], batch_first=True)[0]

    return over_steps(run, rnn)


def near_identity(x):
    return (x @ x.mT).tanh() / 64 + torch.eye(x.shape[1])


def first(result):
    return result[0] if isinstance(result, tuple) else result


def own_matrix(function):
    """Runs `function` on each step's vector, and on a positive definite matrix from the step after it."""

    def per_step(x):
        later = ahead(x).mT
        result = function(later[..., None] * later[..., None, :] + torch.diag(torch.arange(1, C + 1).to(x)), x.mT)
        results = result if isinstance(result, tuple) else (result,)
        return sum(part.reshape(len(x), x.shape[2], -1).abs().sum(2).to(x.dtype) for part in results)[:, None]

    return per_step


def resampled(shift, mode, stretch=1, padding="zeros"):
    def at_a_grid(x):
        places = torch.arange(x.shape[-1] * stretch, dtype=x.dtype) / stretch + shift
        grid = torch.stack([(2 * places + 1) / x.shape[-1] - 1, 0 * places], -1).expand(len(x), 1, -1, 2)
        return F.grid_sample(x[:, :, None], grid, mode, padding, align_corners=False)[:, :, 0]

    return at_a_grid


def overlap_added(change, kernel=4, stride=2, padding=2):
    def folded(x):
        cut = {"kernel_size": (1, kernel), "stride": (1, stride), "padding": (0, padding)}
        frames = F.unfold(x[:, :, None], **cut).unflatten(1, (C, kernel))
        return F.fold(change(frames).flatten(1, 2), (1, x.shape[-1]), **cut)[:, :, 0]

    return folded


def _matrices_and_grids():
    linalg = torch.linalg
    of_a_matrix = "inv inv_ex pinv det slogdet matrix_exp eig eigvals eigh eigvalsh svd svdvals cholesky cholesky_ex"
    return {
        **{name: own_matrix(lambda a, _, name=name: getattr(linalg, name)(a)) for name in of_a_matrix.split()},
        "logdet": own_matrix(lambda a, _: a.logdet()),
        "cholesky_inverse": own_matrix(lambda a, _: torch.cholesky_inverse(linalg.cholesky(a))),
        "cholesky_solve": own_matrix(lambda a, b: torch.cholesky_solve(b[..., None], linalg.cholesky(a))),
        "solve for a vector": own_matrix(linalg.solve),
        "solve_ex": own_matrix(lambda a, b: linalg.solve_ex(a, b[..., None, :], left=False)),
        "solve, with the steps as columns": lambda x: linalg.solve(torch.eye(C, dtype=x.dtype) + 1, x),
        "solve, with the steps as rows": lambda x: linalg.solve(torch.eye(C, dtype=x.dtype) + 1, x.mT, left=False).mT,
        "cholesky of a window, its first row": each_window(
            lambda w: linalg.cholesky(w[..., None] * w[..., None, :] + torch.eye(3, dtype=w.dtype))[..., 0, 0]
        ),
        "grid behind": resampled(-1.5, "bilinear"),
        "grid a little ahead": resampled(0.01, "bilinear", padding="border"),
        "grid, nearest": resampled(0.7, "nearest"),
        "grid, cubic": resampled(-1.5, "bicubic"),
        "grid, twice as dense": resampled(-1.25, "bilinear", stretch=2),
        "fold of unfold": overlap_added(torch.tanh),
        "fold, with a scan in each frame": overlap_added(lambda frames: frames.cumsum(2)),
        "fold, with a shortcut": overlap_added(lambda frames: frames + frames.mean(2, keepdim=True)),
        "fold of reversed frames": overlap_added(lambda frames: frames.flip(2), 3, 3, 3),
    }


def _past():
    return {
        "cummin": lambda x: x.cummin(-1).values,
        "cumprod": lambda x: (1 + x / 1000).cumprod(-1),
        "logcumsumexp": lambda x: x.logcumsumexp(-1),
        "triu": lambda x: x @ (x.mT @ x).triu(),
        "_softmax": lambda x: weigh(x, aten._softmax(masked_scores(x), -1, False)),
        "_safe_softmax": lambda x: weigh(x, aten._safe_softmax(masked_scores(x), -1)),
        "log_softmax": lambda x: weigh(x, masked_scores(x).log_softmax(-1).exp()),
        "_log_softmax": lambda x: weigh(x, aten._log_softmax(masked_scores(x), -1, False).exp()),
        "baddbmm": lambda x: weigh(
            x, torch.baddbmm((steps_apart(x, 2) < 0) * x.new_tensor(-1e30), x.mT.tanh(), x.tanh()).softmax(-1)
        ),
        "rnn_relu": over_steps(lambda x, rnn: rnn(x)[0], steady(nn.RNN(C, C, nonlinearity="relu", batch_first=True))),
        "rnn_relu_cell": Apply(recurrence, steady(nn.RNNCell(C, C, nonlinearity="relu"))),
        "rnn_tanh_cell": Apply(recurrence, nn.RNNCell(C, C)),
        **{f"packed {kind.__name__}": packed(kind(C, C)) for kind in (nn.LSTM, nn.GRU, nn.RNN)},
        "packed rnn_relu": packed(steady(nn.RNN(C, C, nonlinearity="relu"))),
        "solve_triangular": over_steps(lambda x: torch.linalg.solve_triangular(near_identity(x), x, upper=False)),
        "solve_triangular from the right": lambda x: torch.linalg.solve_triangular(
            near_identity(x.mT), x, upper=True, left=False
        ),
        "triangular_solve": over_steps(lambda x: aten.triangular_solve(x, near_identity(x), True, True)[0]),
    }


def steady(rnn):
    """With positive weights, a ReLU never forgets."""
    for weight in rnn.parameters():
        nn.init.uniform_(weight, 0.1, 0.25) if weight.dim() == 2 else nn.init.constant_(weight, 3)
    return rnn


def _global():
    return {
        "dot": lambda x: x * torch.dot(x[0, 0], x[0, 1]),
        "vdot": lambda x: x * torch.vdot(x[0, 0], x[0, 1]),
        "a mean loss": lambda x: x * F.mse_loss(x, x.tanh()),
        "histc": lambda x: x * x.histc(4, -900, 900).std(),
        "bincount": lambda x: x * (x[0, 0] > 0).long().bincount(minlength=2)[0],
        "all and any": lambda x: x * (1 + torch._is_all_true(x < 5) + 2 * torch._is_any_true(x < -5)),
        "native_group_norm": lambda x: torch.native_group_norm(x, None, None, *x.shape, 2, 1e-5)[0],
        "_native_batch_norm_legit": lambda x: aten._native_batch_norm_legit(x, None, None, True, 0, 1e-5)[0],
        "complex fft": lambda x: torch.fft.fft(complex_of(x)).abs(),
    }


SINGLE_OPERATORS = {
    (reach, name): operation
    for reach, table in (
        ("local", _local),
        ("local", _per_step),
        ("local", _moves),
        ("local", _matrices_and_grids),
        ("past", _past),
        ("global", _global),
    )
    for name, operation in seeded(table).items()
}
