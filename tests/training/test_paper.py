"""The recipes that follow SFBR-PSortNet, against the paper's own numbers."""

from pathlib import Path

import pytest
import torch

from nearfar.backends.networks.keypoint.network import KeypointNetwork
from nearfar.core.config import parse_settings
from nearfar.formats.datasets.reader import RANDOM_SPLITS, read_dataset
from nearfar.formats.yaml_files import read_yaml
from nearfar.training.keypoint.recipe import KeypointRecipe

RECIPES = Path(__file__).parents[2] / "recipes"


def load_recipe(name):
    return parse_settings(KeypointRecipe, read_yaml(RECIPES / f"{name}.yaml"), name)


def test_psortnet_has_33_million_parameters():
    network = KeypointNetwork(load_recipe("psortnet").network, class_count=5)
    assert round(sum(parameter.numel() for parameter in network.parameters()) / 1e6) == 33
    with torch.no_grad():
        assert network(torch.zeros(2, 3, 64, 64)).logits.shape == (2, 16 * 16, 5)


def test_psortnet_schedule_matches_paper_epochs_and_batch_sizes():
    schedule = load_recipe("psortnet").schedule.resolve_epochs(image_count=800)
    assert (schedule.frozen_steps, schedule.steps) == (100 * 100, 300 * 200)
    assert schedule.count_samples_before(schedule.frozen_steps) == 100 * 800
    assert schedule.count_samples_before(schedule.total_steps) == 400 * 800
    assert (
        schedule.compute_learning_rate(0),
        schedule.compute_learning_rate(0, plateau_count=99),
    ) == (5e-4, 5e-6)


@pytest.mark.parametrize("name", ["psortnet", "pairs"])
def test_pairs_recipe_uses_no_depth_targets(name):
    recipe = load_recipe(name)
    assert not (recipe.loss.depth or recipe.typical_size_m or recipe.finish.ground)


def test_random_split_matches_paper_sizes(tmp_path):
    (tmp_path / "label_2").mkdir()
    for index in range(7481):
        (tmp_path / "label_2" / f"{index:06}.txt").touch()
    parts = [
        {labels.image_id for labels in read_dataset(tmp_path, split).images}
        for split in RANDOM_SPLITS
    ]
    assert [len(part) for part in parts] == [6234, 623, 623]
    assert len(set.union(*parts)) == 6234 + 623 + 623
    assert min(parts[2]) < "000100" and max(parts[2]) > "007400"
