import copy

import pytest
import torch
from torch import nn

from jvs.train.core.muon import WEIGHT_DECAY, Muon, flatten_weight
from jvs.train.core.optimiser import Optimiser, Schedule


def create_channels_last_network():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv3d(3, 4, 3), nn.Conv3d(4, 12, 1), nn.Conv3d(12, 1, 3))
    return network.to(memory_format=torch.channels_last_3d)


@pytest.mark.parametrize("shape", [(6, 4, 3, 3, 3), (24, 5, 1, 1)])
def test_muon_update_matches_torch_muon(shape):
    torch.manual_seed(0)
    weight = torch.randn(shape)
    initial = flatten_weight(weight).clone()
    matrix = initial.clone()
    muon = Muon([weight])
    muon.param_groups[0]["lr"] = 0.1
    torch_muon = torch.optim.Muon([matrix], lr=0.1, weight_decay=WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        weight.grad = torch.randn(shape)
        matrix.grad = flatten_weight(weight.grad).clone()
        muon.step()
        torch_muon.step()
    assert (flatten_weight(weight) - matrix).norm() < 0.05 * (matrix - initial).norm()  # torch uses bfloat16


@pytest.mark.parametrize("kind", ["muon", "adam"])
def test_optimiser_after_state_restore_matches_uninterrupted_step(kind):
    def run_step(network, optimiser, seed):
        torch.manual_seed(seed)
        network(torch.randn(1, 3, 6, 6, 6)).square().mean().backward()
        assert optimiser.step(0.2)

    reference = create_channels_last_network()
    optimiser = Optimiser(reference, Schedule(0.01, kind))
    run_step(reference, optimiser, 1)
    resumed = copy.deepcopy(reference)
    restored = Optimiser(resumed, Schedule(0.01, kind))
    restored.load_state_dict({name: value.contiguous().clone() for name, value in optimiser.state_dict().items()})
    run_step(reference, optimiser, 2)
    run_step(resumed, restored, 2)
    torch.testing.assert_close(resumed.state_dict(), reference.state_dict(), rtol=0, atol=0)
