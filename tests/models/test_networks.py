"""The networks' common contract, their papers' structure, and the registry."""

import subprocess
import sys

import pytest
import safetensors.torch
import torch
from torch import nn

from omtseg.data.phantoms import make_phantom
from omtseg.errors import InputError
from omtseg.models.channels import Channels
from omtseg.models.losses import Loss
from omtseg.models.networks import NETWORKS, build_network, require_trusted
from omtseg.models.networks.dense import DenseBlock
from omtseg.models.networks.res_gated import ResNetMBlock

SMALL = (8, 16, 32)


def build(name, widths=SMALL, in_channels=4, out_channels=3, **options):
    torch.manual_seed(0)
    return build_network(name, in_channels, out_channels, widths, options)


def on_meta(name, widths=None, **options):
    with torch.device("meta"):
        return build(name, widths, **options)


def parts(network, kind):
    return [module for module in network.modules() if isinstance(module, kind)]


def channels_last(network):
    return torch.channels_last_3d if network.spatial_dims == 3 else torch.channels_last


@pytest.mark.parametrize("name", NETWORKS)
def test_trains_in_channels_last_bfloat16(name):
    network = build(name, in_channels=3, out_channels=4)
    network.to(memory_format=channels_last(network))
    shape = [multiple * network.stride for multiple in (2, 3, 1)[: network.spatial_dims]]
    images = torch.randn(2, 3, *shape).contiguous(memory_format=channels_last(network))
    with torch.autocast("cpu"):
        logits = network(images)
    assert logits.shape == (2, 4, *shape)
    logits.float().square().mean().backward()
    # DDP fails on a parameter that the output does not use.
    assert all(parameter.grad is not None and parameter.grad.isfinite().all() for parameter in network.parameters())


@pytest.mark.parametrize("name", NETWORKS)
def test_default_widths_accept_the_smallest_stated_input(name):
    network = on_meta(name)
    shape = [max(network.min_side, network.stride)] + [network.stride] * (network.spatial_dims - 1)
    assert network(torch.empty(2, 4, *shape, device="meta")).shape == (2, 3, *shape)


@pytest.mark.parametrize("name", NETWORKS)
def test_weights_survive_safetensors(name, tmp_path):
    saved, loaded = build(name).eval(), build(name).eval()
    for parameter in saved.parameters():
        nn.init.normal_(parameter, std=0.1)
    safetensors.torch.save_file(saved.state_dict(), tmp_path / "weights")
    loaded.load_state_dict(safetensors.torch.load_file(tmp_path / "weights"))
    images = torch.randn(1, 4, *[2 * saved.stride] * saved.spatial_dims)
    torch.testing.assert_close(loaded(images), saved(images))


@pytest.mark.parametrize("name", NETWORKS)
def test_overfits_one_phantom(name):
    phantom = make_phantom(8, shape=(24, 24, 24), spacing_mm=(6.0, 7.0, 6.0))
    images, labels = torch.from_numpy(phantom.image).float(), torch.from_numpy(phantom.labels)
    images = (images - images.mean((1, 2, 3), keepdim=True)) / images.std((1, 2, 3), keepdim=True)
    corner = (labels.nonzero().float().mean(0) - 8).clamp(0, 8).int().tolist()
    box = (..., *(slice(start, start + 16) for start in corner))
    images, labels = images[box], labels[box]
    network = build(name)
    if network.spatial_dims == 2:
        images, labels = images.movedim(-1, 0), labels.movedim(-1, 0)
    else:  # PyTorch's fast CPU convolutions need two samples
        images, labels = torch.stack([images, images.flip(-1)]), torch.stack([labels, labels.flip(-1)])
    images = images.contiguous(memory_format=channels_last(network))

    loss = Loss({"dice": 1, "cross_entropy": 1}, {})
    channels = Channels(("WT", "TC", "ET"), ((1, 2, 3), (2, 3), (3,)))
    optimiser = torch.optim.Adam(network.parameters(), 1e-2)
    # A falling rate lets batch norm's stored statistics catch up with the weights.
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 300)
    for _ in range(300):
        optimiser.zero_grad()
        loss(network(images), labels, channels).backward()
        optimiser.step()
        schedule.step()

    found = channels.region_probabilities(network.eval()(images), channels.classes) > 0.5
    for region in range(3):
        true = labels > region
        assert 2 * (found[:, region] & true).sum() / (found[:, region].sum() + true.sum()) > 0.85


def test_res_gated_structure():
    network = on_meta("res-gated")
    blocks = parts(network, ResNetMBlock)
    assert [block.body[0].out_channels for block in blocks] == [16, 32, 64, 128, 256, 128, 64, 32, 16]
    order = [nn.Conv3d, nn.ReLU, nn.Dropout, nn.BatchNorm3d, nn.Conv3d, nn.ReLU, nn.BatchNorm3d]
    assert all([type(layer) for layer in block.body] == order for block in blocks)
    assert [up.mode for up in parts(network, nn.Upsample)] == ["trilinear"] * 4
    assert parts(network, nn.MaxPool3d)
    assert all(convolution.stride == (1, 1, 1) for convolution in parts(network, nn.Conv3d))


def test_resnet_m_block_adds_its_input_before_the_last_relu():
    block = ResNetMBlock(2, 2, 0.0)
    nn.init.zeros_(block.body[-1].weight)
    nn.init.constant_(block.body[-1].bias, -0.5)
    features = torch.randn(1, 2, 3, 3, 3)
    torch.testing.assert_close(block(features), (features - 0.5).relu())


def test_a_closed_gate_hides_the_skip():
    level = build("res-gated").eval().decoder[-1]
    deep, skips = torch.randn(1, 16, 2, 2, 2), torch.randn(2, 1, 8, 4, 4, 4)
    assert not torch.allclose(level(deep, skips[0]), level(deep, skips[1]))
    nn.init.constant_(parts(level.gate, nn.BatchNorm3d)[-1].bias, -100)
    torch.testing.assert_close(level(deep, skips[0]), level(deep, skips[1]))


def test_dense_2d_structure():
    network = on_meta("dense-2d")
    blocks = parts(network, DenseBlock)
    assert [len(block.layers) for block in blocks] == [4] * 9
    assert [type(layer) for layer in blocks[0].layers[0]] == [nn.BatchNorm2d, nn.ReLU, nn.Conv2d]
    inputs = [(layer[2].in_channels, layer[2].kernel_size) for layer in blocks[0].layers]
    assert inputs == [(channels, (3, 3)) for channels in (32, 48, 64, 80)]
    transitions = [level[0] for level in network.encoder[1:]]
    order = [nn.BatchNorm2d, nn.ReLU, nn.Conv2d, nn.AvgPool2d]
    assert all([type(layer) for layer in transition] == order for transition in transitions)
    kernels = [tuple(transition[2].weight.shape) for transition in transitions]
    assert kernels == [(48, 96, 1, 1), (88, 176, 1, 1), (172, 344, 1, 1), (342, 684, 1, 1)]
    assert on_meta("dense-2d", compression=0.25).encoder[1][0][2].out_channels == 24


def test_ddb_structure():
    network = on_meta("ddb")
    assert len(parts(network, nn.MaxPool3d)) == 3
    assert [(up.kernel_size, up.stride) for up in parts(network, nn.ConvTranspose3d)] == [((2, 2, 2),) * 2] * 3
    blocks = parts(network, DenseBlock)
    assert len(blocks) == 7
    for block in blocks:
        assert [type(layer) for layer in block.layers[0]] == [nn.BatchNorm3d, nn.ReLU, nn.Conv3d]
        assert [(layer[2].kernel_size[0], layer[2].dilation[0]) for layer in block.layers] == [(3, 1), (3, 2), (3, 4)]
    assert network.head[-1].kernel_size == (1, 1, 1)


def test_a_dilated_dense_block_keeps_its_input_and_sees_a_box_without_holes():
    block = DenseBlock(3, 1, 1, (1, 2, 4)).eval()
    for convolution in parts(block, nn.Conv3d):
        nn.init.ones_(convolution.weight)
    impulse, box = torch.zeros(2, 1, 1, 19, 19, 19)
    impulse[..., 9, 9, 9] = 1
    box[..., 2:17, 2:17, 2:17] = 1
    features = block(impulse)
    assert torch.equal(features[:, :1], impulse)
    assert torch.equal(features[:, -1:] > 0, box > 0)


def test_baseline_structure():
    segresnet, dynunet = on_meta("segresnet"), on_meta("dynunet")
    assert [len(level) - 1 for level in segresnet.down_layers] == [1, 2, 2, 4]
    assert {norm.num_groups for norm in parts(segresnet, nn.GroupNorm)} == {8}
    assert len(parts(dynunet, nn.InstanceNorm3d)) == 22
    strided = [layer.out_channels for layer in parts(dynunet, nn.Conv3d) if layer.stride == (2, 2, 2)]
    assert strided == [64, 128, 256, 320, 320]


@pytest.mark.parametrize(
    ("name", "widths", "options", "message"),
    [
        ("unet", None, {}, "'unet'.*resunet, res-gated"),
        ("ddb", None, {"dropout": 0.1}, "'dropout'.*dilations"),
        ("ddb", None, {"dilations": [1, 0]}, "dilations must"),
        ("ddb", (), {}, "one positive number a level"),
        ("ddb", (8, 0), {}, "one positive number a level"),
        ("dense-2d", SMALL, {"compression": 2}, "compression must"),
        ("dense-2d", SMALL, {"layers": "many"}, "many"),
        ("res-gated", SMALL, {"dropout": 2}, "between 0 and 1"),
        ("segresnet", (8, 12), {}, "must double"),
        ("dynunet", (8, 16), {}, "three widths"),
    ],
)
def test_bad_settings_are_refused(name, widths, options, message):
    with pytest.raises(InputError, match=message):
        build(name, widths, **options)


USER_MODULE = """
from torch import nn

class Pointwise(nn.Conv3d):
    def __init__(self, in_channels, out_channels, bias=True):
        super().__init__(in_channels, out_channels, 1, bias=bias)

class Plain(nn.Sequential):
    def __init__(self, in_channels, out_channels, bias=True):
        super().__init__(nn.Conv3d(in_channels, out_channels, 1, bias=bias))

def function(in_channels, out_channels):
    raise AssertionError("only network classes may be called")
"""


@pytest.fixture
def user_module(tmp_path, monkeypatch):
    (tmp_path / "my_networks.py").write_text(USER_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("my_networks", None)


def test_a_users_class_is_imported_only_when_trusted(user_module):
    with pytest.raises(InputError, match="--trust-code"):
        require_trusted("my_networks:Plain", trust_code=False)
    require_trusted("my_networks:Plain", trust_code=True)
    assert "my_networks" not in sys.modules
    network = build_network("my_networks:Plain", 4, 3, None, {"bias": False})
    assert (network.spatial_dims, network.stride, network[0].bias) == (3, 1, None)


@pytest.mark.parametrize(
    ("name", "widths", "message"),
    [
        ("my_networks:Absent", None, "cannot be imported"),
        ("my_absent_module:Plain", None, "PYTHONPATH"),
        ("my_networks:function", None, "not a subclass"),
        ("my_networks:Plain", SMALL, "widths"),
        ("my_networks:Pointwise", None, "stride"),
    ],
)
def test_an_unusable_class_is_explained(user_module, name, widths, message):
    with pytest.raises(InputError, match=message):
        build_network(name, 4, 3, widths, {})


def test_monai_is_imported_only_by_the_networks_that_use_it():
    code = (
        "import sys, omtseg.models.losses; from omtseg.models.networks import build_network;"
        "build_network('ddb', 4, 3, [4], {}); sys.exit('monai' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
