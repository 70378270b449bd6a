import numpy as np
import pytest
import torch
import torchvision
from torch import nn

import fedlib as fl
from fedlib.kernels import SparseConv2d, enlarge, fold, sparsify


def parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize("seed", range(120))
def test_any_convolution_keeps_its_shape_and_folds_exactly(seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    size, core = pick((3, 1), (5, 1), (5, 3), (7, 3), (7, 5), (11, 3))
    mode = pick("zeros", "zeros", "zeros", "reflect", "replicate", "circular")
    padding, dilation = pick(0, 1, 1, 2, (0, 3), "same", "valid"), pick(1, 1, 2, (2, 1))
    stride = 1 if padding == "same" else pick(1, 2, (3, 1))
    conv = nn.Conv2d(
        4, 6, 3, stride, padding, dilation, pick(1, 2), pick(True, False), mode
    ).double()
    least = 14 if mode != "zeros" else 1 if padding in (2, "same") else 5
    x = torch.randn(3, 4, *rng.integers(least, least + 4, 2), dtype=torch.float64)

    wide = sparsify(conv, size, core, branch_norm=pick(True, False))
    for parameter in wide.parameters():
        nn.init.normal_(parameter)
    assert wide(x).shape == conv(x).shape  # in training, which also moves the statistics
    wide.eval()
    plain = fold(wide)
    assert type(plain) is nn.Conv2d
    assert plain.kernel_size == (size, size)
    for output in (plain(x), wide(x)):
        torch.testing.assert_close(output, sum(wide.branch_outputs(x)), atol=1e-10, rtol=0)


@pytest.mark.parametrize("side", [2, 9])
def test_the_summed_kernel_has_the_gradients_of_three_convolutions(side):
    wide = sparsify(nn.Conv2d(2, 3, 3, padding=1).double())
    x = torch.randn(2, 2, side, side, dtype=torch.float64)
    three = sum(
        nn.functional.conv2d(x, branch.weight, branch.bias, padding=padding)
        for branch, padding in zip(wide.branches, [(3, 1), (1, 3), (1, 1)], strict=True)
    )
    found, expected = (
        torch.autograd.grad(output.square().sum(), wide.parameters()) for output in (wide(x), three)
    )
    torch.testing.assert_close(found, expected, atol=1e-10, rtol=0)


def test_the_cross_has_33_taps_from_51_weights():
    conv = nn.Conv2d(1, 1, 3, bias=False)
    assert parameters(sparsify(conv)) == 51
    assert fold(sparsify(conv)).weight.count_nonzero() == 33
    assert fold(enlarge(conv)).weight.count_nonzero() == 49


@pytest.mark.parametrize("replace", [sparsify, enlarge])
def test_the_sum_has_the_replaced_layers_variance(replace):
    torch.manual_seed(0)
    conv, x = nn.Conv2d(32, 32, 3, padding=1, padding_mode="circular"), torch.randn(8, 32, 12, 12)
    assert replace(conv)(x).var().item() == pytest.approx(conv(x).var().item(), rel=0.05)


@pytest.mark.parametrize(
    "make", [torchvision.models.squeezenet1_1, torchvision.models.mobilenet_v2]
)
def test_whole_models_are_copied_and_fold_to_torch_layers(make):
    model, x = make(num_classes=5).eval(), torch.randn(2, 3, 48, 48)
    before = model(x)
    wide = sparsify(model)
    plain = fold(wide)
    assert model(x).equal(before)
    assert not any(
        getattr(m, "kernel_size", 0) == (3, 3) for m in plain.modules() if hasattr(m, "groups")
    )
    assert not any(isinstance(layer, SparseConv2d) for layer in plain.modules())
    torch.testing.assert_close(plain(x), wide(x))


def test_a_shared_layer_stays_shared():
    conv = nn.Conv2d(2, 2, 3)
    wide = sparsify(nn.Sequential(conv, conv))
    assert wide[0] is wide[1]


@pytest.mark.parametrize(("size", "core"), [(6, 3), (7, 2), (3, 3), (3, 5)])
def test_bad_sizes_are_refused(size, core):
    with pytest.raises(fl.InputError, match="odd"):
        sparsify(nn.Conv2d(1, 1, 3), size, core)


def test_a_model_without_3x3_convolutions_is_refused():
    with pytest.raises(fl.InputError, match="no 3×3"):
        sparsify(fl.models.cnn(10))
