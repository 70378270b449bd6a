import pytest
import torch
import torchvision

import fedlib as fl


def parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


def test_published_sizes():
    assert parameters(fl.models.cnn(10)) == 797_962
    assert parameters(fl.models.small_cnn(10)) == 62_006
    with torch.device("meta"):
        assert parameters(fl.Network("resnet34", kernel=7).build(100, (3, 84, 84))) // 10**6 == 119


@pytest.mark.parametrize("name", ["resnet18", "resnet34"])
def test_resnets_are_torchvisions(name):
    theirs, ours = getattr(torchvision.models, name)(num_classes=7), getattr(fl.models, name)(7)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 3, 40, 40)
    torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.parametrize("name", ["cnn", "small-cnn", "mlp", "resnet18", "resnet34"])
@pytest.mark.parametrize("shape", [(1, 8, 8), (1, 28, 28), (3, 16, 16), (3, 84, 200), (4, 2, 5)])
def test_every_model_for_images_fits_every_shape(name, shape):
    model = fl.Network(name, width=8, head=True).build(5, shape)
    assert model(torch.rand(2, *shape)).shape == (2, 5)
    assert model[-1].in_features == 256


def test_a_network_reads_back_from_its_name():
    network = fl.Network("resnet18", width=8, head=True, kernel=5)
    assert fl.Network.parse(str(network)) == network


def test_resnets_take_a_small_stem_and_group_norm():
    network = fl.Network.parse("resnet18:width=8,stem=3,norm=group")
    model = network.build(5, (3, 32, 32))
    assert fl.Network.parse(str(network)) == network
    assert torch.nn.Sequential(*list(model)[:5])(torch.rand(1, 3, 32, 32)).shape == (1, 8, 32, 32)
    assert not list(model.buffers())
    assert sum(isinstance(layer, torch.nn.GroupNorm) for layer in model.modules()) == 20
