"""BatchNorm and the fold as formulas in fp32 torch, each with a fault that is switched on by name.

They stand in for `batch_norm_relu` and `folded_block_end`, and share no code with the kernels.
"""

import torch
import torch.nn.functional as F

from mocofast.kernels.batch_norm.reference import EPSILON, Activation
from mocofast.kernels.fold.layer import Folded

TILE_ROWS = 64

FORWARD = [
    "the shift is dropped",
    "the mean is not subtracted",
    "the variance is not centred",
    "another group's mean",
    "another group's spread",
    "the statistics lose their last tile",
]
BACKWARD = [
    "the gradient's mean is not subtracted",
    "the gradient's slope is not subtracted",
    "both corrections are dropped",
    "the gradient's products are not centred",
    "another group's gradient mean",
    "another group's slope",
    "another group's spread, backward",
    "the gradient's sums lose their last tile",
    "the gradient's products lose their last tile",
    "the scale's gradient loses a group",
    "the ReLU lets every gradient through",
]
OF_A_SHORTCUT = ["the shortcut is dropped"]
OF_TWO_GRADIENTS = ["one of two gradients is dropped"]
OF_A_POOL = ["the pool spreads its gradient evenly"]
OF_THE_FOLD = [
    "the weight's gradient has no correction",
    "the weight's gradient loses a group",
    "the input's gradient has no constant term",
]
OF_HALVING = ["the other pixels are kept"]
OF_THE_NEXT_SUMS = ["the next sums lose their last tile"]


class Fault(str):
    """Each method does what a kernel would, or goes wrong if it is given this fault's name."""

    def dropped(self, values, *names):
        return 0 * values if self in names else values

    def of_group(self, values, name):
        return values.roll(1, 0) if self == name else values

    def rows(self, values, name):
        return values[:, : -(values.shape[1] % TILE_ROWS or TILE_ROWS)] if self == name else values

    def over_groups(self, values, name):
        return (values[:-1] if self == name else values).sum(0)

    def gradient_of(self, right, wrong, name):
        """The values of `right`, with the gradient of `wrong()`."""
        if self != name:
            return right
        other = wrong()
        return right.detach() + (other - other.detach())


def as_rows(x, group_size):
    return x.permute(0, 2, 3, 1).reshape(len(x) // group_size, -1, x.shape[1]).float()


def as_images(rows, like):
    return rows.view(len(like), *like.shape[2:], -1).permute(0, 3, 1, 2)


def outer_products(left, right):
    return left.mT @ right


def normalized(x, mean, variance, gamma, beta, fault):
    """Statistics are `[groups, 1, C]`. Also returns them as a kernel does, and 1 / spread."""
    rows, r = x.shape[1], (variance + EPSILON).rsqrt()
    moments = torch.cat([mean, variance * rows / (rows - 1)], 1)
    mean = fault.dropped(fault.of_group(mean, "another group's mean"), "the mean is not subtracted")
    s = gamma * fault.of_group(r, "another group's spread")
    return torch.addcmul(fault.dropped(beta, "the shift is dropped") - mean * s, x, s), moments, r


def corrections(dbeta, dgamma, r, gamma, rows, fault):
    """The terms of `dx = (g - offset - (x - mean) * slope) * s`."""
    both = "both corrections are dropped"
    offset = fault.of_group(dbeta / rows, "another group's gradient mean")
    slope = fault.of_group(r * dgamma / rows, "another group's slope")
    return (
        fault.dropped(offset, "the gradient's mean is not subtracted", both),
        fault.dropped(slope, "the gradient's slope is not subtracted", both),
        gamma * fault.of_group(r, "another group's spread, backward"),
    )


class BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gamma, beta, fault):
        summed, rows = fault.rows(x, "the statistics lose their last tile"), x.shape[1]
        mean, squares = (t.sum(1, keepdim=True) / rows for t in (summed, summed.square()))
        variance = squares - fault.dropped(mean.square(), "the variance is not centred")
        y, moments, r = normalized(x, mean, variance, gamma, beta, fault)
        ctx.kept = x, gamma, mean, r, fault
        return y, moments

    @staticmethod
    def backward(ctx, g, _):
        x, gamma, mean, r, fault = ctx.kept
        dbeta = fault.rows(g, "the gradient's sums lose their last tile").sum(1, keepdim=True)
        products = g * (x - fault.dropped(mean, "the gradient's products are not centred"))
        products = fault.rows(products, "the gradient's products lose their last tile")
        dgamma = r * products.sum(1, keepdim=True)
        offset, slope, s = corrections(dbeta, dgamma, r, gamma, x.shape[1], fault)
        dx = (x - mean).mul_(-slope).add_(g).sub_(offset).mul_(s)
        dgamma = fault.over_groups(dgamma, "the scale's gradient loses a group")
        return dx, dgamma[0], dbeta.sum(0)[0], None


class Fold(torch.autograd.Function):
    """With the letters of `kernels/fold/algebra.py`."""

    @staticmethod
    def forward(ctx, a, w, gamma, beta, fault):
        summed, rows = fault.rows(a, "the statistics lose their last tile"), a.shape[1]
        mu = summed.sum(1, keepdim=True) / rows
        centring = fault.dropped(mu.mT * mu, "the variance is not centred")
        ws = w @ (outer_products(summed, summed) / rows - centring)
        y, moments, r = normalized(a @ w.T, mu @ w.T, (ws * w).sum(2)[:, None], gamma, beta, fault)
        ctx.kept = a, w, gamma, mu, ws, r, fault
        return y, moments

    @staticmethod
    def backward(ctx, g, _):
        a, w, gamma, mu, ws, r, fault = ctx.kept
        rows, lost = a.shape[1], "the gradient's products lose their last tile"
        dbeta = fault.rows(g, "the gradient's sums lose their last tile").sum(1, keepdim=True)
        m = outer_products(fault.rows(g, lost), fault.rows(a, lost))
        m -= fault.dropped(dbeta.mT * mu, "the gradient's products are not centred")
        dgamma = r * (m * w).sum(2)[:, None]
        correction = (gamma * r * r * dgamma).mT * ws
        dw = (gamma * r).mT * m - fault.dropped(correction, OF_THE_FOLD[0])
        offset, slope, s = corrections(dbeta, dgamma, r, gamma, rows, fault)
        of_g, of_a = s.mT * w, w.T @ ((s * slope).mT * w)
        da = g @ of_g - a @ of_a + fault.dropped(mu @ of_a - offset @ of_g, OF_THE_FOLD[2])
        dgamma = fault.over_groups(dgamma, "the scale's gradient loses a group")
        # As in the kernels, the shift's gradient has sums of its own.
        return da, fault.over_groups(dw, OF_THE_FOLD[1]), dgamma[0], g.sum((0, 1)), None


class KeepsWhole(torch.autograd.Function):
    """The check finds a halved output's whole where the real fold saves it."""

    @staticmethod
    def forward(ctx, halved, whole):
        ctx.save_for_backward(None, whole)
        return halved.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, None


def block_end(normalize, branch, shortcut, fault):
    y, *moments = normalize(branch)
    if isinstance(shortcut, tuple):
        shortcut, of_shortcut = normalize(shortcut)
        moments.append(of_shortcut)
    if shortcut is not None:
        y = y + fault.dropped(shortcut.float(), *OF_A_SHORTCUT)
    return y, [each.detach() for each in moments]


def relu(x, fault):
    return fault.gradient_of(x.relu(), lambda: x, "the ReLU lets every gradient through")


def first_of_two(y, dtype, fault):
    return fault.gradient_of(y, lambda: 0 * y, *OF_TWO_GRADIENTS).to(dtype)


def batch_norm_relu(fault, branch, group_size, shortcut, pool, **_):
    def normalize(branch):
        rows, moments = BatchNorm.apply(as_rows(branch.x, group_size), *branch[1:], fault)
        return as_images(rows, branch.x), moments

    total, moments = block_end(normalize, branch, shortcut, fault)
    y = total
    if pool:
        y = F.max_pool2d(total, 3, 2, 1)
        y = fault.gradient_of(y, lambda: F.avg_pool2d(total, 3, 2, 1), *OF_A_POOL)
    y, dtype = relu(y, fault), branch.x.dtype
    return Activation(first_of_two(y, dtype, fault), y.to(dtype)), moments


def folded_block_end(fault, branch, group_size, shortcut, next_weight, halve, **_):
    def normalize(branch):
        x, weight, gamma, beta, stride = branch
        x, w = x[:, :, ::stride, ::stride], weight.flatten(1).float()
        rows, moments = Fold.apply(as_rows(x, group_size), w, gamma, beta, fault)
        return as_images(rows, x), moments

    total, moments = block_end(normalize, branch, shortcut, fault)
    y, dtype = relu(total, fault), branch.x.dtype
    following = sums = None
    if next_weight is not None:
        rows = (as_rows(y, group_size) @ next_weight.flatten(1).float().T).to(dtype)
        following, summed = as_images(rows, y), fault.rows(rows.detach().float(), *OF_THE_NEXT_SUMS)
        sums = torch.stack([summed.sum(1), summed.square().sum(1)], 1)[:, None]
    skip = first_of_two(y, dtype, fault)
    if halve:
        first = int(fault in OF_HALVING)
        skip = KeepsWhole.apply(skip[:, :, first::2, first::2], y.detach().to(dtype))
    return Folded(skip, following, sums, moments)
