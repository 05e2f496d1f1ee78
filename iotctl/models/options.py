"""The options of `train`, and the defaults that a table's recipe gives them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from iotctl.models.registry import SearchSpace
from iotctl.table.steps.simulation import SIMULATE_STEP
from iotctl.table.table import Table


@dataclass(frozen=True)
class TrainOptions:
    """The validated options of `train`.

    `names` holds a name for each entry of `models`. `search_space` holds the hyperparameter flags,
    and `model_search_spaces` the values of `--set` for each model. For `monotone_features` and
    `weight_column`, None selects the recipe's default, and an empty value selects none.
    """

    models: Sequence[str]
    names: Sequence[str]
    search_space: SearchSpace
    model_search_spaces: Mapping[str, SearchSpace]
    attack_classes: Sequence[str]
    fpr: float | None
    variant: str
    as_published: bool
    seeds: Sequence[int]
    device: str
    monotone_features: Sequence[str] | None
    weight_column: str | None

    def get_search_space(self, model: str) -> SearchSpace:
        """Return the values of all flags, and those of `--set` for `model`."""
        return {**self.search_space, **self.model_search_spaces[model]}

    def apply_recipe_defaults(self, table: Table) -> TrainOptions:
        """Return the options with the defaults that `simulate` recorded in `table`, if it did.

        Defaults that name a feature or a column that a later stage removed are ignored.
        """
        step = table.recipe.find_last_step(SIMULATE_STEP)
        if step is None:
            return self
        defaults = step.params["training"]
        options = replace(self, search_space={"rounds": [defaults["rounds"]], **self.search_space})
        if self.monotone_features is None:
            features = [name for name in defaults["monotone"] if name in table.features]
            options = replace(options, monotone_features=features)
        if self.weight_column is None and defaults["weight"] in table.schema:
            options = replace(options, weight_column=defaults["weight"])
        return options
