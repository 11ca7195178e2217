"""The regularization ramp, and the stored form of a recipe."""

from rsnas.nets.registry import RBPC
from rsnas.training.recipes import (
    Recipe,
    regularization_ramp,
    segmentation_recipe,
    with_stored_augmentation,
)


def test_regularization_ramps_up_later_for_a_large_dataset():
    assert [regularization_ramp(epochs, 5e6) for epochs in (20, 110, 200)] == [0, 0.5, 1]
    assert [regularization_ramp(epochs, 200e6) for epochs in (80, 440, 800)] == [0, 0.5, 1]


def restricted(state, keys):
    """Leave out, at every depth, the settings that `keys` lacks."""
    if not isinstance(keys, dict):
        return state
    return {key: restricted(state[key], inner) for key, inner in keys.items()}


def test_a_recipe_keeps_the_stored_keys_and_values_that_stopped_runs_have():
    stored = {
        "batch_size": 16,
        "crop_size": 128,
        "learning_rate": 0.008,
        "weight_decay": 0.015,
        "worn_weight_decay": 0.1,
        "augmentation": {
            "zoom": 1.3,
            "turned_share": 0.7,
            "only_flips": False,
            "overhang": 0.25,
            "contrast": 0.25,
            "brightness": 0.3,
            "colour": 0.1,
            "blurred_share": 0.15,
            "distortion": 0.2,
            "band_mixing": 0.5,
            "conditions": {
                "coarse_share": 0.3,
                "coarsening": 3,
                "hazy_share": 0.2,
                "haze": 0.5,
                "faded_share": 0.2,
            },
        },
        "optimiser": "muon",
        "schedule": "linear",
        "final_rate": 0.01,
        "backbone_rate": 1,
        "max_gradient_norm": None,
        "drop_path": 0,
        "label_smoothing": 0,
        "epochs": None,
    }
    recipe = with_stored_augmentation(segmentation_recipe(RBPC, "robust"), stored)
    assert restricted(recipe.to_state(), stored) == stored
    assert Recipe.model_validate(stored) == recipe.replace(building_oversampling=1)
